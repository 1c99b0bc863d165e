"""What a node is known to produce."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes


def value_of(node: Any) -> Any:
    """Return a node's fake value, in a lowered or a captured graph. Anything that is no node is its own value."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def attribute(node: fx.Node) -> Any:
    """Return what a `get_attr` or `call_module` node names."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def mode_of(graph: fx.Graph) -> fakes.FakeTensorMode:
    return fakes.mode_of(map(value_of, graph.nodes))


def sizes(numbers: Any) -> tuple[fakes.Size, ...]:
    """Return a shape or strides in a form that compares and hashes without adding a guard."""
    return tuple(number if type(number) is int else fakes.to_sympy(number) for number in numbers)


def strides(tensor: torch.Tensor) -> tuple[fakes.Size, ...]:
    """Return the strides that matter: that of a dimension of size 1 is given as 0."""
    if tensor.layout != torch.strided:
        return ()
    pairs = zip(sizes(tensor.shape), sizes(tensor.stride()), strict=True)
    return tuple(0 if size == 1 else stride for size, stride in pairs)


def signature(value: Any) -> Hashable:
    """Return all that tracing can see of a value."""
    if isinstance(value, torch.Tensor):
        layout = sizes(value.stride()) if value.layout == torch.strided else value.layout
        return value.dtype, value.device, sizes(value.shape), layout
    if isinstance(value, (list, tuple)):
        return tuple(map(signature, value))
    return type(value).__name__, fakes.to_sympy(value) if isinstance(value, fakes.SYMBOLIC) else repr(value)


def describe(value: Any) -> str:
    """Return a tensor as `float32[4, 8]`, for messages."""
    if not isinstance(value, torch.Tensor):
        return str(value)
    return f"{dtype_name(value.dtype)}[{', '.join(map(str, sizes(value.shape)))}]"


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def is_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), (*fakes.SYMBOLIC, int, float))


def widened(x: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def shape_of(node: Any) -> tuple[fakes.Size, ...]:
    """Return the `sizes` of a node's tensor."""
    return sizes(value_of(node).shape)


def offset_of(tensor: torch.Tensor) -> fakes.Size:
    return fakes.to_sympy(tensor.storage_offset())


def nodes_in(arguments: Any) -> list[fx.Node]:
    """Return the nodes among nested arguments, with repeats."""
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return found


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in fakes.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def evaluate(node: fx.Node, known: Mapping[fx.Node, Any]) -> Any:
    """Run a call on the `known` values of its inputs, or on the attributes that the others name."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: known[arg] if arg in known else attribute(arg))
    return node.target(*args, **kwargs)  # type: ignore[operator]
