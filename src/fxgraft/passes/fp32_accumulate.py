"""Running half-precision matrix products in float32."""

from __future__ import annotations

import torch
from torch import fx

from fxgraft.graph import OpSet, edit
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.values import value_of
from fxgraft.lower.decompose import inherited_meta

_HALF = (torch.float16, torch.bfloat16)
_NAMES = ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "matmul", "linear", "einsum")
_PRODUCTS = OpSet(f"aten::{name}" for name in _NAMES)
_CAST = torch.ops.aten._to_copy.default


def widen_products(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        halves = list(filter(_is_half, node.all_input_nodes))
        if halves and _is_half(node) and _PRODUCTS.matches(node) and not is_outside(node):
            _widen(node, halves)


def _is_half(node: fx.Node) -> bool:
    return getattr(value_of(node), "dtype", None) in _HALF


def _widen(node: fx.Node, halves: list[fx.Node]) -> None:
    with node.graph.inserting_before(node):
        wide = {half: edit.call(node, _CAST, half, dtype=torch.float32) for half in halves}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: wide.get(arg, arg))
        product = edit.call(node, node.target, *args, **kwargs)  # type: ignore[arg-type]
        result = edit.call(node, _CAST, product, dtype=value_of(node).dtype)
    for added in (*wide.values(), product, result):
        added.meta.update(inherited_meta(node))
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
