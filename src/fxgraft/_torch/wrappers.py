"""The higher-order ops that carry a call through a functional graph, and how each lays out arguments and results."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._higher_order_ops.effects import with_effects
from torch.fx import Node

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload, is_list, schema_of, unbind, written_arguments

_VIEW_FIELDS = {
    torch.ops.aten.as_strided.default: ("size", "stride", "storage_offset"),
    torch.ops.aten.slice.Tensor: ("slice_dim", "slice_start", "slice_end"),
}
"""The keywords, after an argument's own prefix, that hold the arguments of each kind of `View`."""


@dataclass(frozen=True)
class View:
    """A view stands for `op(base, *args)`: a mutated argument that a wrapper holds as part of a larger tensor.

    >>> view = fg.graph.View(torch.fx.Graph().placeholder("cache"), torch.ops.aten.slice.Tensor, (0, 2, 4))
    """

    base: Node
    op: OpOverload
    args: tuple[Any, ...]


def wrapped_op(node: Node) -> Any:
    """Return the op that a wrapper node calls, or None if the node is no wrapper."""
    if has_functional_writes(node):
        return node.args[0]
    return node.args[1] if node.target is with_effects else None


def has_functional_writes(node: Node) -> bool:
    """Return whether the node returns its op's writes as new values."""
    return node.target is auto_functionalized_v2 or node.target is auto_functionalized


def inner_call(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments that a wrapper node gives its op."""
    if node.target is with_effects:
        return tuple(node.args[2:]), dict(node.kwargs)
    op = wrapped_op(node)
    if not isinstance(op, OpOverload):
        return (), dict(node.kwargs)
    names = [argument.name for argument in schema_of(op).arguments]
    kwargs: dict[str, Any] = {name: node.kwargs[name] for name in names if name in node.kwargs}
    if node.target is auto_functionalized_v2:
        for argument in written_arguments(op):
            name = argument.name
            length: Any = node.kwargs.get(f"_{name}_length")
            if not is_list(argument):
                kwargs[name] = _written(node, f"_{name}")
            else:
                kwargs[name] = None if length is None else [_written(node, f"_{name}_{i}") for i in range(length)]
    return (), kwargs


def written_path(node: Node, name: str, element: int | None) -> tuple[int, ...] | None:
    """Return the indices that lead from a wrapper's result to an argument's new value, or None if it was None."""
    op = wrapped_op(node)
    written = written_arguments(op)
    position = [argument.name for argument in written].index(name)
    first = _first_written(op)
    if node.target is auto_functionalized:
        return (first + position,) if element is None else (first + position, element)
    if element is None and is_list(written[position]):
        raise ValueError(f"{name!r} is a list, whose tensors come back one by one: ask for '{name}[0]', and so on")
    key = f"_{name}_base_index" if element is None else f"_{name}_{element}_base_index"
    if key not in node.kwargs and element is None:  # An op tagged `out` returns its buffers and takes no bases.
        return (position,) if len(written) > 1 else ()
    index: Any = node.kwargs.get(key)
    return None if index is None else (first + index,)


def _first_written(op: OpOverload) -> int:
    """Return where in a wrapper's result the new values begin. An op with no result has a None before them."""
    return max(len(schema_of(op).returns), 1)


def _written(node: Node, prefix: str) -> Node | View | None:
    kwargs: Any = node.kwargs
    index = kwargs.get(f"{prefix}_base_index")
    if index is None:
        return None
    base = kwargs["_all_bases"][index]
    for op, fields in _VIEW_FIELDS.items():
        if f"{prefix}_{fields[-1]}" in kwargs:
            return View(base, op, tuple(kwargs[f"{prefix}_{field}"] for field in fields))
    return base


def bases(node: Node) -> dict[tuple[int, ...], Node]:
    """Return each tensor that a wrapper copies and writes, by the indices that lead to its new value in the result."""
    op = wrapped_op(node)
    first = _first_written(op)
    kwargs: Any = node.kwargs
    if "_all_bases" in kwargs:
        return {(first + index,): base for index, base in enumerate(kwargs["_all_bases"])}
    found: dict[tuple[int, ...], Node] = {}
    for index, argument in enumerate(written_arguments(op), first):
        given = kwargs.get(argument.name)
        if isinstance(given, Node):
            found[index,] = given
        elif given is not None:
            found.update({(index, place): tensor for place, tensor in enumerate(given) if tensor is not None})
    return found


def makes_its_outputs(node: Node) -> bool:
    """Return whether a wrapper allocates the tensors that its op writes, as it does for an op tagged `out`."""
    return any(f"_{written.name}_dtype" in node.kwargs for written in written_arguments(node.args[0]))  # type: ignore[arg-type]


def unwrap_traced_arguments(node: Node) -> None:
    """Turn the traced arguments of a wrapper that writes nothing into its op's. Inductor restores their strides."""
    if "eager_input_vals" in node.meta:
        traced = node.meta["eager_input_vals"][1]
        given = {name: traced.get(name, value) for name, value in inner_call(node)[1].items()}
        node.meta["eager_input_vals"] = unbind(wrapped_op(node), given)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that a wrapper would copy and write for this one, while AOTAutograd traces."""
    base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def set_base(node: Node, path: tuple[int, ...], base: Node) -> None:
    """Replace the one of the wrapper's `bases` that is at `path`."""
    kwargs: Any = node.kwargs
    op = wrapped_op(node)
    index = path[0] - _first_written(op)
    name, rest = ("_all_bases", (index,)) if "_all_bases" in kwargs else (written_arguments(op)[index].name, path[1:])
    node.update_kwarg(name, [*kwargs[name][: rest[0]], base, *kwargs[name][rest[0] + 1 :]] if rest else base)


def is_only_view_of_base(node: Node, name: str) -> bool:
    """Return whether no other written argument lies in the same tensor as `name`."""
    indices = [value for key, value in node.kwargs.items() if key.endswith("_base_index")]
    return indices.count(node.kwargs[f"_{name}_base_index"]) == 1


def replace_base(node: Node, name: str, tensor: Node) -> None:
    """Make the written argument `name` the whole of `tensor`."""
    set_base(node, written_path(node, name, None), tensor)  # type: ignore[arg-type]
    stale = {f"_{name}_{field}" for fields in (*_VIEW_FIELDS.values(), ["alias"]) for field in fields}
    node.kwargs = {key: value for key, value in node.kwargs.items() if key not in stale}


def views(node: Node, field: str) -> dict[str, Node]:
    """Return the base of each written view that has this field, by what the names of its fields begin with."""
    kwargs: Any = node.kwargs
    prefixes = [key.removesuffix(field) for key in kwargs if key.endswith(f"_{field}")]
    indices = {prefix: kwargs.get(f"{prefix}base_index") for prefix in prefixes}
    return {prefix: kwargs["_all_bases"][index] for prefix, index in indices.items() if index is not None}


@functools.cache
def counts_slices_from_storage() -> bool:
    """Return whether this torch counts a written slice's bounds from the start of the storage, not of its base."""
    from torch._higher_order_ops.auto_functionalize import try_use_slice

    with fakes.real_tensors():
        base = torch.empty(4, device="meta")[1:]
        return bool(try_use_slice(base, base[1:]) == (0, 2, 4))
