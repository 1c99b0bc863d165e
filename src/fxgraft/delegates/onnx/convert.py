"""From a block's graph to an ONNX model, whose inputs are `input0`, `input1` and so on."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import onnxruntime
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.machine import own_version
from fxgraft.cache.store import Cache
from fxgraft.delegates.onnx.builder import NUMBER_DTYPES, Builder, Unconvertible, Value
from fxgraft.delegates.onnx.converters import CONVERTERS
from fxgraft.graph import edit, op_name
from fxgraft.graph.identity import identify
from fxgraft.graph.values import attribute, is_number, sizes, value_of
from fxgraft.lower.decompose import splice

if TYPE_CHECKING:
    from fxgraft.delegates.onnx.support import Support


def converted(block: fx.GraphModule, support: Support, cache: Cache | None) -> bytes:
    """Return the block's model. It holds no weight, so one entry of the cache serves every checkpoint."""
    if cache is None or not all(map(is_torchs, block.graph.nodes)):
        return to_model(_decomposed(block, support), support)
    versions = torch.__version__, onnxruntime.__version__, own_version()
    key = f"{identify(block).key} {support.providers} {sorted(support.inexact)} {versions}"
    if (model := cache.get("onnx", key)) is None:
        cache.put("onnx", key, model := to_model(_decomposed(block, support), support))
    return model


def is_torchs(node: fx.Node) -> bool:
    """Return False for a call of a user's op, whose decomposition is in no cache key."""
    return not isinstance(node.target, OpOverload) or node.target.namespace in ("aten", "prims")


def _decomposed(block: fx.GraphModule, support: Support) -> fx.GraphModule:
    module, decomposer = edit.working_copy(block), support.decomposer()
    for node in list(module.graph.nodes):
        if isinstance(node.target, OpOverload) and not is_number(node) and not support.takes_whole(node):
            if (body := decomposer.body(node)) is None:
                raise Unconvertible(f"{op_name(node)} has no decomposition that ONNX Runtime can run")
            splice(node, body)
    return module


def converter_of(node: fx.Node) -> Callable[..., Any] | None:
    return CONVERTERS.get(str(node.target) if isinstance(node.target, OpOverload) else node.target)


def to_model(module: fx.GraphModule, support: Support) -> bytes:
    """Translate a graph, or raise `Unconvertible` for a call that no converter handles."""
    builder = Builder(support.inexact)
    values: dict[fx.Node, Any] = {}
    with fakes.real_tensors():
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            values[node] = _like(value_of(node), builder.input(f"input{position}", *_type(value_of(node))))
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
    if isinstance(fake, torch.Tensor):
        return fake.dtype, sizes(fake.shape)
    return NUMBER_DTYPES[
        {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(fake), type(fake))
    ], ()
