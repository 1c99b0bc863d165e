"""Merging the packed linear layers that read one value, such as those for queries, keys and values, into one call.

They keep their prepared weights, so that costs no memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import fx

from fxgraft.graph import edit, effects, op_name
from fxgraft.graph.values import value_of
from fxgraft.kernels import native

_MOST = 3


def merge_linears(graph: fx.Graph) -> None:
    """Merge in a piece, where the weights are inputs. Each call moves up to the first, so nothing may write them."""
    names = {f"{space}::{kind}" for space in native.NAMESPACES for kind in ("packed_linear", "int8_linear")}
    calls = [node for node in graph.nodes if node.op == "call_function" and op_name(node) in names]
    written = effects.written_roots(graph)
    groups = defaultdict(list)
    for node in calls:
        x, *weights = node.all_input_nodes
        is_fixed = all(weight.op == "placeholder" for weight in weights)
        if is_fixed and written.isdisjoint([effects.root(x), *weights]):
            groups[node.target, x].append(node)
    for group in groups.values():
        for start in range(0, len(group) - 1, _MOST):
            _merge(group[start : start + _MOST])


def _merge(nodes: Sequence[fx.Node]) -> None:
    first = nodes[0]
    x: Any = first.args[0]
    ops = native.ops_for(value_of(x))
    with first.graph.inserting_before(first):
        op = (ops.two_linears if len(nodes) == 2 else ops.three_linears).default
        items = edit.items_of(
            edit.call(first, op, x, *itertools.chain(*map(_layer, nodes))), [node.meta for node in nodes]
        )
    for node, item in zip(nodes, items, strict=True):
        node.replace_all_uses_with(item)
    edit.erase_unused(nodes)


def _layer(node: fx.Node) -> tuple[Any, ...]:
    """Return the packed weight, the scales, the bias and the number of outputs."""
    _, packed, second, third = node.args
    outputs = int(value_of(node).shape[-1])
    return (packed, second, third, outputs) if "int8" in op_name(node) else (packed, None, second, outputs)
