"""Letting a backward graph overwrite the large tensors that were saved for it alone, such as a model's logits.

AOTAutograd's own donation makes `retain_graph=True` an error. Here such a backward pass works on copies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import autograd, fakes
from fxgraft.graph import effects
from fxgraft.graph.meta import DONATED, SAVED_AS
from fxgraft.graph.values import tensors_in, value_of
from fxgraft.observer import Piece

LEAST_BYTES = 16 << 20
"""Smaller tensors are not worth a piece of their own for a layer that differs in this alone."""
_KEPT_ON_CONTEXT = "saved_tensor_with_no_vc_check"
"""Torch's mark on a tensor that a backward pass does not free."""


def name_candidates(joint: fx.Graph) -> None:
    """Name the large values of a joint graph, so that a saved one is known again in both halves."""
    for node in joint.nodes:
        value = value_of(node)
        if node.op == "call_function" and torch.is_tensor(value) and value.layout == torch.strided:
            is_large = (fakes.hint(value.numel()) or 0) * value.itemsize >= LEAST_BYTES
            if is_large and value.is_contiguous() and not node.meta.get(_KEPT_ON_CONTEXT):
                node.meta[SAVED_AS] = node.name


def saved_alone(forward: fx.Graph) -> set[str]:
    """Return the names of the final forward graph's results whose storage is no input's and no other result's."""
    outputs: Any = forward.output_node().args[0]
    results = [node for node in outputs if isinstance(node, fx.Node) and torch.is_tensor(value_of(node))]
    seen = [*results, *forward.find_nodes(op="placeholder")]
    roots = Counter(map(effects.root, seen))
    storages = Counter(fakes.storage_of(tensor) for tensor in tensors_in(list(map(value_of, seen))))
    alone = [node for node in results if roots[effects.root(node)] == storages[fakes.storage_of(value_of(node))] == 1]
    return {node.meta[SAVED_AS] for node in alone if SAVED_AS in node.meta and effects.root(node).op != "get_attr"}


def donate(outer: fx.Graph, pieces: Sequence[Piece], names: Collection[str]) -> list[Piece]:
    """Give each named input of a backward graph to the last piece that reads it, if only pieces do."""
    by_call = {piece.call: piece for piece in pieces}
    for saved in outer.find_nodes(op="placeholder"):
        if saved.meta.get(SAVED_AS) not in names or not saved.users or not by_call.keys() >= saved.users.keys():
            continue
        piece = by_call[call := max(saved.users)]
        position = call.args.index(saved)
        piece.graph.graph.find_nodes(op="placeholder")[position].meta[DONATED] = True
        by_call[call] = replace(piece, key=f"{piece.key} donating {position}")
        with outer.inserting_before(call):
            call.update_arg(position, owned := outer.call_function(copy_if_retained, (saved,)))
        owned.meta["val"] = value_of(saved)
    return list(by_call.values())


def copy_if_retained(saved: Tensor) -> Tensor:
    return saved.clone() if autograd.is_graph_retained() else saved
