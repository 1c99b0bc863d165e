"""The graph that calls the compiled blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxgraft._torch import fakes
from fxgraft.graph import edit, split_marks
from fxgraft.graph.values import value_of
from fxgraft.observer import Code
from fxgraft.offload.extract import Cutout
from fxgraft.offload.planner import Planner

_Strided = tuple[tuple[int, ...], tuple[int, ...], int]
"""Sizes, strides and offset."""


def link(planner: Planner, cutouts: Sequence[Cutout], codes: Mapping[int, Code]) -> fx.GraphModule:
    """Return the graph in which each delegate's block is a call of the code that `codes` has for its position."""
    graph, owner = fx.Graph(), nn.Module()
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = edit.copy_node(node, graph, owner, copy)
        return copies[node]

    def layout(value: torch.Tensor) -> Any:
        numbers = tuple(value.shape), value.stride(), value.storage_offset()
        return fx.node.map_arg(fakes.tree_map(planner.sizes.node, numbers), copy)

    for node in planner.module.graph.find_nodes(op="placeholder"):
        copy(node)
    for position, cutout in enumerate(cutouts):
        if position not in codes:
            for node in cutout.step.nodes:
                copy(node)
            continue
        values = tuple(map(value_of, cutout.outputs))
        target = _Checked(codes[position], cutout.block.name, [(value.dtype, value.device) for value in values])
        call = graph.call_function(target, (tuple(map(layout, values)), *map(copy, cutout.inputs)))
        call.meta["val"] = values
        split_marks.mark([call])
        metas = [edit.provenance(node) | {"val": value_of(node)} for node in cutout.outputs]
        copies.update(zip(cutout.outputs, edit.items_of(call, metas), strict=True))
    copy(planner.module.graph.output_node())
    return fakes.lazy_module(owner, graph)


@dataclass(eq=False)
class _Checked:
    """Runs a block's code, and holds its results to what the graph expects."""

    code: Code
    name: str
    kinds: Sequence[tuple[torch.dtype, torch.device]]
    __name__ = "offloaded"

    def __call__(self, layouts: Sequence[_Strided], *args: Any) -> list[torch.Tensor]:
        results, name, kinds = self.code(*args), self.name, self.kinds
        if isinstance(results, torch.Tensor):
            results = (results,)
        if not isinstance(results, (tuple, list)) or len(results) != len(kinds):
            got = len(results) if isinstance(results, (tuple, list)) else f"a {type(results).__name__}"
            raise RuntimeError(f"A block of {name} has {len(kinds)} results, but its code returned {got}")
        return [_restored(name, *parts) for parts in zip(results, layouts, kinds, strict=True)]


def _restored(name: str, result: Any, layout: _Strided, kind: tuple[torch.dtype, torch.device]) -> torch.Tensor:
    """Return the result as PyTorch would have laid it out, which later views and compiled code expect."""
    shape, strides, offset = layout
    if not isinstance(result, torch.Tensor) or result.shape != shape:
        got = f"the shape {list(result.shape)}" if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
        raise RuntimeError(f"A block of {name} returned {got} in place of a tensor of shape {list(shape)}")
    if (result.dtype, result.device) == kind and result.storage_offset() == offset:
        actual = result.stride()
        if actual == strides or all(size == 1 or a == b for size, a, b in zip(shape, actual, strides, strict=True)):
            return result
    if not offset:
        return torch.empty_strided(shape, strides, dtype=kind[0], device=kind[1]).copy_(result)
    return fakes.empty_at(*layout, *kind).copy_(result)
