"""Folding the sum and the ReLU that follow one of our convolutions into it."""

from __future__ import annotations

from typing import Any

from torch import fx

from fxgraft.graph import effects
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.traits import aten
from fxgraft.graph.values import signature, value_of
from fxgraft.kernels import native
from fxgraft.kernels.conv.candidates import is_our_conv

_ADDEND, _RELU = 3, 4


def fold_epilogues(graph: fx.Graph) -> None:
    written = effects.written_roots(graph)
    for conv in list(filter(is_our_conv, graph.nodes)):
        while len(conv.users) == 1 and not conv.args[_RELU]:
            (user,) = conv.users
            nodes = [conv, user, *conv.all_input_nodes, *user.all_input_nodes]
            if is_outside(conv) or is_outside(user) or not written.isdisjoint(map(effects.root, nodes)):
                break
            if user.kwargs or signature(value_of(user)) != signature(value_of(conv)):
                break
            if user.target is aten.relu.default:
                conv.update_arg(_RELU, True)
            elif conv.args[_ADDEND] is None and (addend := _addend(user, conv)) is not None:
                user.prepend(conv)
                conv.update_arg(_ADDEND, addend)
            else:
                break
            user.replace_all_uses_with(conv)
            graph.erase_node(user)


def overwrite_addends(graph: fx.Graph) -> None:
    """Put each sum in the place of an addend that only earlier convolutions read, which spares a large allocation."""
    convolutions = {node for node in graph.nodes if is_our_conv(node) and not is_outside(node)}
    written = effects.written_roots(graph)
    for conv in sorted(convolutions):
        addend: Any = conv.args[_ADDEND]
        if addend not in convolutions or addend in written or addend is conv.args[0]:
            continue
        if all(user in convolutions and user <= conv for user in addend.users):
            conv.replace_all_uses_with(addend)
            conv.target, conv.meta["val"] = native.ops_for(value_of(addend)).conv_onto.default, None


def _addend(node: fx.Node, conv: fx.Node) -> fx.Node | None:
    others = [source for source in node.all_input_nodes if source is not conv]
    is_sum = node.target is aten.add.Tensor and len(others) == 1
    return others[0] if is_sum and signature(value_of(others[0])) == signature(value_of(conv)) else None
