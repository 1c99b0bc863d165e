"""Making the views that a custom op writes independent of where their base begins in its storage.

Torch describes such a view by its offset in the storage. No guard holds an input to one offset, as when each layer gets
its part of one KV cache, and a write that is put in place moves to another storage.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fxgraft._torch import writes
from fxgraft.graph import edit
from fxgraft.graph.identity import FROM_BASE
from fxgraft.graph.sizes import Sizes
from fxgraft.graph.values import value_of
from fxgraft.lower.updates import is_wrapped_write

aten = torch.ops.aten


def correct_slices(graph: fx.Graph) -> None:
    """Torch counts a written slice's bounds from the start of the storage, and then takes them from the base."""
    sizes = Sizes(graph)
    for node in filter(is_wrapped_write, graph.nodes):
        for prefix, base in writes.views(node, "slice_dim").items():
            value, dim = value_of(base), node.kwargs[f"{prefix}slice_dim"]
            before = value.storage_offset() // value.stride(dim) if writes.counts_slices_from_storage() else 0
            for name in f"{prefix}slice_start", f"{prefix}slice_end":
                if sizes.knows(bound := value_of(node.kwargs[name]) - before):
                    node.update_kwarg(name, sizes.node(bound))


def count_from_bases(graph: fx.Graph) -> None:
    """Have each written view that is given by strides ask its base for its offset at run time."""
    sizes = Sizes(graph)

    def from_base(user: fx.Node, base: fx.Node, offset: Any) -> Any:
        if not sizes.knows(distance := value_of(offset) - value_of(base).storage_offset()):
            return offset
        further = sizes.node(distance)
        with graph.inserting_before(user):
            start = edit.call(user, aten.sym_storage_offset.default, base)
            total = edit.call(user, operator.add, start, further)
        start.meta[FROM_BASE] = total.meta[FROM_BASE] = True
        return total

    for node in graph.nodes:
        if is_wrapped_write(node):
            for prefix, base in writes.views(node, "storage_offset").items():
                name = f"{prefix}storage_offset"
                node.update_kwarg(name, from_base(node, base, node.kwargs[name]))
        elif node.meta.pop(FROM_BASE, False):
            node.update_arg(len(node.args) - 1, from_base(node, node.all_input_nodes[0], node.args[-1]))
