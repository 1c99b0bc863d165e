"""From a block's graph to an ONNX model."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.delegates.onnx.builder import NUMBER_DTYPES, Builder, Unconvertible, Value
from fxgraft.delegates.onnx.converters import CONVERTERS, short_name
from fxgraft.graph import op_name
from fxgraft.graph.values import attribute, is_number, sizes, value_of


def converter_of(node: fx.Node) -> Callable[..., Any] | None:
    return CONVERTERS.get(short_name(node.target) if isinstance(node.target, OpOverload) else node.target)


def to_model(module: fx.GraphModule, inexact: Collection[str]) -> bytes:
    """Translate a graph, or raise `Unconvertible` for a call that no converter handles."""
    builder = Builder(inexact)
    values: dict[fx.Node, Any] = {}
    with fakes.real_tensors():
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            values[node] = _like(value_of(node), builder.input(position, *_type(value_of(node))))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = builder.constant(attribute(node))
            elif node.op == "call_function":
                values[node] = _call(builder, node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        results: Any = module.graph.output_node().args[0]
        return builder.model([values[node] for node in results]).SerializeToString()


def _call(builder: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
    expected = builder.result = value_of(node)
    if node.target is operator.getitem:
        if (item := args[0][args[1]]) is None and node.users:
            raise Unconvertible(f"its result {args[1]} is not converted")
        return item
    if is_number(node) and isinstance(fixed := fakes.to_sympy(expected), (int, float)):
        return fixed
    if (converter := converter_of(node)) is None:
        raise Unconvertible(f"{op_name(node)} has no ONNX form")
    result = converter(builder, *args, **kwargs)
    if isinstance(expected, (tuple, list)):
        return [None if item is None else _like(fake, item) for fake, item in zip(expected, result, strict=True)]
    return _like(expected, result)


def _like(fake: Any, value: Value) -> Value:
    """Round a converter's result to the dtype that torch gives it."""
    dtype, shape = _type(fake)
    return replace(value.to(dtype), shape=shape, is_number=not isinstance(fake, torch.Tensor))


def _type(fake: Any) -> tuple[torch.dtype, tuple[Any, ...]]:
    return (fake.dtype, sizes(fake.shape)) if isinstance(fake, torch.Tensor) else (NUMBER_DTYPES[type(fake)], ())
