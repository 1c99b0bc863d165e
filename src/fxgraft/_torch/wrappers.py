"""The higher-order ops that carry a call through a functional graph, and how each lays out arguments and results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._higher_order_ops.effects import with_effects
from torch.fx import Node

from fxgraft._torch.operators import OpOverload, is_list, schema_of, written_arguments


@dataclass(frozen=True)
class View:
    """A written argument that `auto_functionalized_v2` holds as part of a larger tensor: `op(base, *args)`."""

    base: Node
    op: OpOverload
    args: tuple[Any, ...]


def wrapped_op(node: Node) -> Any:
    """The op that a wrapper node calls, or None if the node is no wrapper."""
    target = node.target
    if target is auto_functionalized_v2 or target is auto_functionalized:
        return node.args[0]
    return node.args[1] if target is with_effects else None


def has_functional_writes(node: Node) -> bool:
    """Whether the node returns its op's writes as new values."""
    return node.target is auto_functionalized_v2 or node.target is auto_functionalized


def inner_call(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that a wrapper node gives its op."""
    if node.target is with_effects:
        return tuple(node.args[2:]), dict(node.kwargs)
    op = wrapped_op(node)
    if not isinstance(op, OpOverload):
        return (), dict(node.kwargs)
    kwargs: dict[str, Any] = {
        each.name: node.kwargs[each.name] for each in schema_of(op).arguments if each.name in node.kwargs
    }
    if node.target is auto_functionalized_v2:
        for each in written_arguments(op):
            if not is_list(each):
                kwargs[each.name] = _written(node, f"_{each.name}")
                continue
            length: Any = node.kwargs[f"_{each.name}_length"]
            kwargs[each.name] = None if length is None else [_written(node, f"_{each.name}_{i}") for i in range(length)]
    return (), kwargs


def written_path(node: Node, name: str, element: int | None) -> tuple[int, ...] | None:
    """The indices that lead from a functional wrapper's result to an argument's new value; None if it was None."""
    op = wrapped_op(node)
    written = written_arguments(op)
    position = [each.name for each in written].index(name)
    first = max(len(schema_of(op).returns), 1)
    if node.target is auto_functionalized:
        return (first + position,) if element is None else (first + position, element)
    if element is None and is_list(written[position]):
        raise ValueError(f"{name!r} is a list, whose tensors come back one by one: ask for '{name}[0]', and so on")
    key = f"_{name}_base_index" if element is None else f"_{name}_{element}_base_index"
    if key not in node.kwargs and element is None:  # An op tagged `out` returns its buffers and takes no bases.
        return (position,) if len(written) > 1 else ()
    index: Any = node.kwargs.get(key)
    return None if index is None else (first + index,)


def _written(node: Node, prefix: str) -> Node | View | None:
    kwargs: Any = node.kwargs
    index = kwargs.get(f"{prefix}_base_index")
    if index is None:
        return None
    base = kwargs["_all_bases"][index]
    for op, fields in (
        (torch.ops.aten.as_strided.default, ("size", "stride", "storage_offset")),
        (torch.ops.aten.slice.Tensor, ("slice_dim", "slice_start", "slice_end")),
    ):
        if f"{prefix}_{fields[-1]}" in kwargs:
            return View(base, op, tuple(kwargs[f"{prefix}_{field}"] for field in fields))
    return base
