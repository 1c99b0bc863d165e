"""Giving a written view a node of its own, so that a pattern's parameter can stand for it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, wrappers
from fxgraft.graph import View, arguments, edit, effects, layout, output
from fxgraft.graph.meta import FROM_BASE
from fxgraft.graph.symbols import always_equal
from fxgraft.graph.traits import SCATTERED_VIEW, aten
from fxgraft.graph.values import offset_of, shape_of, signature, value_of
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.skeleton import Skeleton

_SCATTERS = {view: scatter for scatter, view in SCATTERED_VIEW.items()}


def unfold_written_views(index: GraphIndex, skeleton: Skeleton) -> None:
    """Turn `op_(view(base))`, for the writing ops of a pattern, into a view, a write and a scatter back."""
    for own in skeleton.index.graph.nodes:
        if wrappers.has_functional_writes(own):
            for node in index.nodes(skeleton.form(skeleton.index.ref(own).term).kind):
                for name, argument in arguments(node).items() if wrappers.has_functional_writes(node) else ():
                    is_own = isinstance(argument, View) and wrappers.is_only_view_of_base(node, name)
                    if is_own and _is_dense(argument.base):
                        _unfold(index, node, name, argument)


def _is_dense(node: fx.Node) -> bool:
    """Return whether a tensor has no gaps. A scatter into one that has would change strides that views rely on."""
    value = value_of(node)
    return always_equal([fakes.span(value.shape, value.stride())], [value.numel()])


def _unfold(index: GraphIndex, node: fx.Node, name: str, view: View) -> None:
    graph, updated, base = node.graph, output(node, name), view.base
    with graph.inserting_before(node):
        part = edit.call(node, view.op, base, *view.args)
    is_whole = layout.numel(shape_of(part)) == layout.numel(shape_of(base))
    is_reshape = is_whole and layout.is_contiguous(value_of(part)) and layout.is_contiguous(value_of(base))
    if is_reshape and view.op is aten.as_strided.default:
        part.target, part.args = aten.view.default, (base, view.args[0])
    part.meta[FROM_BASE] = part.target is aten.as_strided.default
    wrappers.replace_base(node, name, part)
    if base.target is _SCATTERS[view.op] and repr(base.args[2:]) == repr(view.args):  # Written there just before.
        wrappers.replace_base(node, name, base.args[1])  # type: ignore[arg-type]
        base = base.args[0]  # type: ignore[assignment]
    edit.infer(node)
    if updated is not None:
        with graph.inserting_before(updated):
            new = edit.call(node, operator.getitem, *updated.args)
            if part.target is aten.view.default:
                whole = edit.call(node, aten.view.default, new, _shape_nodes(base))
            else:
                whole = graph.call_function(_SCATTERS[view.op], (base, new, *view.args))
                # Torch's shape rules for these ops forget the base's offset.
                whole.meta = edit.provenance(node) | {"val": value_of(updated), FROM_BASE: part.meta[FROM_BASE]}
        updated.replace_all_uses_with(whole)
        graph.erase_node(updated)
        _read_directly(index, whole, part, new)
        index.changed(whole)
        index.added([new, whole])
    index.reread(node)
    edit.erase_unused([part, view.base])


def _read_directly(index: GraphIndex, whole: fx.Node, part: fx.Node, new: fx.Node) -> None:
    """Have the ops that read the written view again get it straight from the write."""
    views = effects.aliases(whole)[1:]
    if whole.target is aten.view.default or signature(value_of(new)) != signature(value_of(part)):
        return
    for view in views:
        for user in list(view.users) if _is_same_view(view, part) else ():
            if user.op == "call_function" and user not in views:
                user.replace_input_with(view, new)
    edit.erase_unused(views)
    index.changed(new)


def _is_same_view(first: fx.Node, second: fx.Node) -> bool:
    """Return whether two nodes, whose fake values lie in equally laid out storage, have the same elements."""
    values = value_of(first), value_of(second)
    if not all(isinstance(value, torch.Tensor) for value in values):
        return False
    return len({(signature(value), offset_of(value)) for value in values}) == 1


def _shape_nodes(node: fx.Node) -> list[Any]:
    dims = enumerate(shape_of(node))
    return [size if isinstance(size, int) else edit.call(node, aten.sym_size.int, node, dim) for dim, size in dims]
