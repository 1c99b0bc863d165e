"""Running half-precision matrix products in float32."""

from __future__ import annotations

import torch
from torch import fx

from fxgraft.graph import OpSet, edit
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.values import value_of
from fxgraft.lower.decompose import inherited_meta

_HALF = (torch.float16, torch.bfloat16)
_PRODUCTS = OpSet(
    f"aten::{name}"
    for name in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "matmul", "linear", "einsum")
)
_CAST = torch.ops.aten._to_copy.default


def widen_products(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        operands = node.all_input_nodes
        if _is_half(node) and any(map(_is_half, operands)) and _PRODUCTS.matches(node) and not is_outside(node):
            _widen(node)


def _is_half(node: fx.Node) -> bool:
    return getattr(value_of(node), "dtype", None) in _HALF


def _widen(node: fx.Node) -> None:
    with node.graph.inserting_before(node):
        wide = {
            each: edit.call(node, _CAST, each, dtype=torch.float32) for each in node.all_input_nodes if _is_half(each)
        }
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: wide.get(each, each))
        product = edit.call(node, node.target, *args, **kwargs)  # type: ignore[arg-type]
        result = edit.call(node, _CAST, product, dtype=value_of(node).dtype)
    for each in (*wide.values(), product, result):
        each.meta.update(inherited_meta(node))
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
