"""From a block's graph to an ONNX model, whose inputs are `input0`, `input1` and so on.

The model is left to ONNX Runtime to optimise: onnxscript's optimiser takes `x + 1e-9` for `x`.
"""

from __future__ import annotations

import functools
from importlib.metadata import version
from typing import TYPE_CHECKING

import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes import common
from onnxscript.version_converter import ConvertVersionPass
from torch import fx

from fxgraft._torch import fakes, onnx
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.machine import own_version
from fxgraft.cache.store import Cache
from fxgraft.graph import edit as aot
from fxgraft.graph import op_name
from fxgraft.graph.identity import identify
from fxgraft.graph.symbols import guards_forbidden
from fxgraft.graph.values import attribute, is_number, mode_of, value_of
from fxgraft.lower.decompose import splice

if TYPE_CHECKING:
    from fxgraft.delegates.onnx.support import Support


def converted(block: fx.GraphModule, support: Support, cache: Cache | None) -> bytes:
    """The model holds no weight, so one entry of the cache serves every checkpoint."""
    if cache is None or not all(map(_is_torchs, block.graph.nodes)):
        return to_model(_opened(block, support))
    key = f"{identify(block).key} {support.providers} {_versions()}"
    if (model := cache.get("onnx", key)) is None:
        cache.put("onnx", key, model := to_model(_opened(block, support)))
    return model


def _is_torchs(node: fx.Node) -> bool:
    """What a user's op decomposes into is not in the key."""
    return not isinstance(node.target, OpOverload) or node.target.namespace in ("aten", "prims")


@functools.cache
def _versions() -> str:
    packages = torch.__version__, onnxruntime.__version__, version("onnxscript"), version("onnx_ir")
    return f"{packages} {own_version()}"


def _opened(block: fx.GraphModule, support: Support) -> fx.GraphModule:
    module, decomposer = aot.working_copy(block), support.decomposer()
    for node in list(module.graph.nodes):
        if isinstance(node.target, OpOverload) and not is_number(node) and not support.takes_whole(node):
            if (body := decomposer.body(node)) is None:
                raise NotImplementedError(f"{op_name(node)} has no decomposition that ONNX Runtime can run")
            splice(node, body)
    return module


def to_model(module: fx.GraphModule) -> bytes:
    """Translate a graph whose calls all have converters. It takes the module over."""
    constants = _constants_as_inputs(module)
    with guards_forbidden(mode_of(module.graph)):
        model = onnx.translate(module)
    graph = model.graph
    for tensor in reversed(constants):
        value = graph.inputs.pop()
        value.name = f"constant{len(graph.initializers)}"
        value.const_value = ir.tensor(tensor.detach().contiguous(), name=value.name)
        graph.register_initializer(value)
    ir.passes.Sequential(
        ConvertVersionPass(onnx.OPSET),  # It also inlines functions, and drops what is unused.
        common.OutputFixPass(),
        common.ClearMetadataAndDocStringPass(),
        common.NameFixPass(),
    )(model)
    for position, value in enumerate(graph.inputs):
        value.name = f"input{position}"
    return ir.to_proto(model).SerializeToString()


def _constants_as_inputs(module: fx.GraphModule) -> list[torch.Tensor]:
    graph = module.graph
    anchor = next(node for node in graph.nodes if node.op != "placeholder")
    nodes = graph.find_nodes(op="get_attr")
    constants = list(map(attribute, nodes))
    for node in nodes:
        with graph.inserting_before(anchor):
            placeholder = graph.placeholder(f"{node.name}_input")
        placeholder.meta["val"] = fakes.fresh(value_of(node), mode_of(graph))
        node.replace_all_uses_with(placeholder)
    for node in nodes:
        graph.erase_node(node)
    return constants
