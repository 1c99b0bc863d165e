"""What a node is known to produce."""

from __future__ import annotations

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes


def value_of(node: Any) -> Any:
    """A node's fake value, in a lowered or a captured graph. Anything that is no node is its own value."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def attribute(node: fx.Node) -> Any:
    """What a `get_attr` or `call_module` node names."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def mode_of(graph: fx.Graph) -> fakes.FakeTensorMode:
    return fakes.mode_of(map(value_of, graph.nodes))


def sizes(numbers: Any) -> tuple[fakes.Size, ...]:
    """A shape or strides in a form that compares and hashes without adding a guard."""
    return tuple(each if type(each) is int else fakes.to_sympy(each) for each in numbers)


def strides(tensor: torch.Tensor) -> tuple[fakes.Size, ...]:
    """The strides that matter: that of a dimension of size 1 is given as 0."""
    if tensor.layout != torch.strided:
        return ()
    return tuple(
        0 if size == 1 else step for size, step in zip(sizes(tensor.shape), sizes(tensor.stride()), strict=True)
    )


def signature(value: Any) -> Hashable:
    """All that tracing can see of a value."""
    if isinstance(value, torch.Tensor):
        layout = sizes(value.stride()) if value.layout == torch.strided else value.layout
        return value.dtype, value.device, sizes(value.shape), layout
    if isinstance(value, (list, tuple)):
        return tuple(map(signature, value))
    return type(value).__name__, fakes.to_sympy(value) if isinstance(value, fakes.SYMBOLIC) else repr(value)


def describe(value: Any) -> str:
    """A tensor as `float32[4, 8]`, for messages."""
    if not isinstance(value, torch.Tensor):
        return str(value)
    return f"{dtype_name(value.dtype)}[{', '.join(map(str, sizes(value.shape)))}]"


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def is_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), (*fakes.SYMBOLIC, int, float))


def widened(x: torch.Tensor) -> torch.Tensor:
    """In float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
