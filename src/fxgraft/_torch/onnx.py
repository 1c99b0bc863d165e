"""The parts of torch's ONNX exporter that translate a graph which is lowered already.

`torch.onnx.export` would trace the graph twice more, and knows no input that is a size.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

import onnx_ir as ir
from torch import fx
from torch.onnx._internal.exporter import _constants, _core, _fx_passes, _ir_passes, _registration

OPSET = 20
"""The first with Gelu. Most converters write an older one, which the caller converts."""

onnx_dtype = _core.torch_dtype_to_onnx_dtype


@functools.cache
def _registry() -> _registration.ONNXRegistry:
    def is_news(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in str(record.msg)

    _registration.logger.addFilter(is_news)
    try:
        return _registration.ONNXRegistry.from_torchlib(OPSET)
    finally:
        _registration.logger.removeFilter(is_news)


def has_converter(target: Any) -> bool:
    return _registry().is_registered(target)


def translate(module: fx.GraphModule) -> ir.Model:
    """The model of a graph of calls that have converters and fake values. It takes the module over."""
    _fx_passes.insert_type_promotion_nodes(module)
    for node in module.graph.nodes:
        node.meta = {"val": node.meta.get("val"), "nn_module_stack": {}}
    model = ir.Model(ir.Graph([], [], nodes=[], name="block"), ir_version=_constants.ONNX_IR_VERSION)
    _core._translate_fx_graph(
        module.graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=_registry()
    )
    _ir_passes.add_opset_imports(model)
    model.opset_imports[""] = _constants.TORCHLIB_OPSET  # Or one newer node would hide the others from conversion.
    return model
