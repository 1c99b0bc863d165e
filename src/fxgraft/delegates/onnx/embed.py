"""Making weights constants of a model, so that what depends on them alone is computed once and the runtime packs it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

from fxgraft.delegates.onnx.builder import ONNX_DTYPES, initializer, input_position, pruned_model
from fxgraft.delegates.onnx.convolutions import fuse_convolutions
from fxgraft.delegates.onnx.session import Provider, Session, is_cpu_only

_INLINE_ELEMENTS = 64
"""Shape inference reads sizes and axes only from the model itself, which could not hold more than 2 GB of weights."""


def embedded_session(
    model: bytes, args: Sequence[Any], positions: Collection[int], providers: Sequence[Provider], threads: int | None
) -> Session:
    """Return a session in which the arguments at `positions` are constants. It ignores them from then on."""
    graph = onnx.load_model_from_string(model).graph
    weights, results = {f"input{position}" for position in positions}, {output.name for output in graph.output}
    known = weights | {constant.name for constant in graph.initializer}
    nodes = []
    for node in graph.node:
        if known.issuperset(node.input) and node.output[0] not in results:
            known.add(node.output[0])
        else:
            nodes.append(node)
    read = dict.fromkeys(name for node in nodes for name in node.input if name in known)
    constants = {name: args[input_position(name)].detach() for name in read if name in weights}
    if computed := [name for name in read if name not in weights]:
        outputs = list(map(helper.make_empty_tensor_value_info, computed))
        part = pruned_model(graph.node, graph.input, outputs, graph.initializer)
        constants.update(zip(computed, Session(part.SerializeToString(), providers, threads)(*args), strict=True))
    nodes = fuse_convolutions(nodes, constants, results, may_block=is_cpu_only(providers))
    inputs = [value for value in graph.input if value.name not in weights]
    whole = pruned_model(nodes, inputs, graph.output, [_declared(*constant) for constant in constants.items()])
    external = {proto.name: constants[proto.name] for proto in whole.graph.initializer if proto.external_data}
    return Session(whole.SerializeToString(), providers, threads, external)


def _declared(name: str, tensor: torch.Tensor) -> TensorProto:
    if tensor.numel() <= _INLINE_ELEMENTS:
        return initializer(name, tensor)
    proto = TensorProto(name=name, data_type=ONNX_DTYPES[tensor.dtype], dims=tensor.shape)
    proto.data_location = TensorProto.EXTERNAL
    proto.external_data.add(key="location", value="embedded")
    return proto
