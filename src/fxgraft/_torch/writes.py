"""Editing the wrappers that carry a writing op through a functional graph."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from fxgraft._torch import fakes, operators, wrappers

_VIEW_FIELDS = ("size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end", "alias")


def bases(node: Node) -> dict[tuple[int, ...], Node]:
    """Each tensor that a wrapper copies and writes, by the indices that lead to its new value in the result."""
    op = wrappers.wrapped_op(node)
    first = max(len(operators.schema_of(op).returns), 1)
    kwargs: Any = node.kwargs
    if "_all_bases" in kwargs:
        return {(first + index,): base for index, base in enumerate(kwargs["_all_bases"])}
    found: dict[tuple[int, ...], Node] = {}
    for index, argument in enumerate(operators.written_arguments(op), first):
        given = kwargs.get(argument.name)
        if isinstance(given, Node):
            found[index,] = given
        elif given is not None:
            found.update({(index, place): each for place, each in enumerate(given) if each is not None})
    return found


def makes_its_outputs(node: Node) -> bool:
    """Whether a wrapper allocates the tensors that its op writes, as it does for an op tagged `out`."""
    return any(f"_{written.name}_dtype" in node.kwargs for written in operators.written_arguments(node.args[0]))  # type: ignore[arg-type]


def unwrap_traced_arguments(node: Node) -> None:
    """Turn the traced arguments of a wrapper that writes nothing into its op's. Inductor restores their strides."""
    if "eager_input_vals" in node.meta:
        traced = node.meta["eager_input_vals"][1]
        given = {name: traced.get(name, value) for name, value in wrappers.inner_call(node)[1].items()}
        node.meta["eager_input_vals"] = operators.unbind(wrappers.wrapped_op(node), given)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a wrapper would copy and write for this one, while AOTAutograd traces."""
    base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def set_base(node: Node, path: tuple[int, ...], base: Node) -> None:
    kwargs: Any = node.kwargs
    op = wrappers.wrapped_op(node)
    index = path[0] - max(len(operators.schema_of(op).returns), 1)
    name, rest = (
        ("_all_bases", (index,)) if "_all_bases" in kwargs else (operators.written_arguments(op)[index].name, path[1:])
    )
    node.update_kwarg(
        name, [base if place == rest[0] else each for place, each in enumerate(kwargs[name])] if rest else base
    )


def is_only_view_of_base(node: Node, name: str) -> bool:
    """Whether no other written argument lies in the same tensor as `name`."""
    indices = [value for key, value in node.kwargs.items() if key.endswith("_base_index")]
    return indices.count(node.kwargs[f"_{name}_base_index"]) == 1


def replace_base(node: Node, name: str, tensor: Node) -> None:
    """Make the written argument `name` the whole of `tensor`."""
    set_base(node, wrappers.written_path(node, name, None), tensor)  # type: ignore[arg-type]
    stale = {f"_{name}_{field}" for field in _VIEW_FIELDS}
    node.kwargs = {key: value for key, value in node.kwargs.items() if key not in stale}


def views(node: Node, field: str) -> dict[str, Node]:
    """The base of each written view that has this field, by what the names of its fields begin with."""
    kwargs: Any = node.kwargs
    prefixes = [key.removesuffix(field) for key in kwargs if key.endswith(f"_{field}")]
    return {
        each: kwargs["_all_bases"][kwargs[f"{each}base_index"]] for each in prefixes if f"{each}base_index" in kwargs
    }


@functools.cache
def counts_slices_from_storage() -> bool:
    from torch._higher_order_ops.auto_functionalize import try_use_slice

    with fakes.real_tensors():
        base = torch.empty(4, device="meta")[1:]
        return bool(try_use_slice(base, base[1:]) == (0, 2, 4))
