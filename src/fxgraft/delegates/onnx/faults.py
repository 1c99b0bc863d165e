"""Calls whose conversion loads, but does not give torch's result. They are decomposed or left in PyTorch."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import fakes, operators
from fxgraft.graph import arguments
from fxgraft.graph.values import sizes, value_of
from fxgraft.lower.decompose import used_results

_Test = Callable[[Call], object]
"""Gets the call's arguments by name as fake values, with `x` for the first, and the first `result`."""

_FAULTS: dict[str, list[tuple[_Test, str]]] = {}


def fault_in(node: fx.Node) -> str | None:
    name = operators.packet_name(node.target)  # type: ignore[arg-type]
    given = {key: fakes.tree_map(value_of, each) for key, each in arguments(node).items()}
    x, result = (next(iter(each.values()), None) for each in (given, used_results(node)))
    call = Call(**given | {"x": x, "result": result})
    what = next((what for test, what in _FAULTS.get(name, ()) if test(call)), None)
    if isinstance(call.x, Tensor) and call.x.dim() == 0 and given.get("dim") is not None and name != "aten::unsqueeze":
        what = "needs a tensor that has dimensions"
    if _is_double(call) and any(map(_is_finer_than_float32, fakes.tree_leaves(given))):
        what = "rounds numbers to float32"
    return what and f"the exporter's conversion {what}"


def _is_finer_than_float32(number: Any) -> bool:
    if not isinstance(number, float) or not math.isfinite(number):
        return isinstance(number, torch.SymFloat)
    return abs(number) > torch.finfo().max or struct.unpack("f", struct.pack("f", number))[0] != number


def _fault(names: str, what: str, test: _Test = lambda call: True) -> None:
    for name in names.split():
        _FAULTS.setdefault(name if "::" in name else f"aten::{name}", []).append((test, what))


def _is_float(call: Call) -> bool:
    return call.x.is_floating_point()


def _is_double(call: Call) -> bool:
    return any(getattr(each, "dtype", None) == torch.float64 for each in (call.x, call.result))


def _is_narrow(call: Call) -> bool:
    return call.x.dtype in (torch.float16, torch.bfloat16, torch.bool)


def _casts(call: Call) -> bool:
    return call.result.dtype != call.x.dtype


def _scales_unevenly(call: Call) -> bool:
    scales = [each for name, each in vars(call).items() if name.startswith("scales")]
    pairs = zip(sizes(call.x.shape[2:]), sizes(call.result.shape[2:]), scales, strict=True)
    return any(scale is not None and (scale % 1 or before * int(scale) != after) for before, after, scale in pairs)


def _pads_past_stride(call: Call) -> bool:
    return call.transposed and any(map(operator.ge, sizes(call.output_padding), sizes(call.stride)))


def _scatters_part(call: Call) -> bool:
    return isinstance(getattr(call, "src", None), Tensor) and sizes(call.src.shape) != sizes(call.index.shape)


_fault(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
    "is wrong for a query that may attend to nothing",
)
_fault("as_strided", "ignores the strides of its input")
_fault("copy", "does not broadcast", lambda call: sizes(call.x.shape) != sizes(getattr(call.src, "shape", ())))
_fault("squeeze", "fails for a size other than 1", lambda call: call.result.dim() == call.x.dim())
_fault("amax amin argmax argmin sign", "overlooks NaN", _is_float)
_fault("max min", "overlooks NaN", lambda call: _is_float(call) and not hasattr(call, "other"))
_fault(
    "clamp_max clamp_min",
    "overlooks NaN",
    lambda call: isinstance(vars(call).get("max", vars(call).get("min")), Tensor),
)
_fault("logit", "overlooks NaN", lambda call: call.eps is not None)
_fault("diagonal diagonal_copy", "spreads NaN and infinity", _is_float)
_fault("baddbmm addbmm addmv addr", "spreads NaN from the input that beta=0 ignores", lambda call: call.beta == 0)
_fault("logaddexp logaddexp2 logcumsumexp", "overflows")
_fault("log1p expm1", "loses small values")
_fault("atan2 signbit heaviside", "is wrong at zero or for NaN")
_fault("remainder floor_divide", "rounds the quotient first", lambda call: call.result.is_floating_point())
_fault("div", "rounds the quotient first", lambda call: getattr(call, "rounding_mode", None))
_fault("pow prims::pow", "computes integers as floats", lambda call: not call.result.is_floating_point())
_fault("sum mean", "casts after it has added", lambda call: getattr(call, "dtype", None) and _casts(call))
_fault("linspace logspace histc", "rounds otherwise")
_fault(
    "arange",
    "counts fractional steps in float32",
    lambda call: any(type(n) is float and n % 1 for n in vars(call).values()),
)
_fault("grid_sampler_2d grid_sampler_3d", "rounds otherwise", _is_narrow)
_fault(
    "log2 log10 deg2rad rad2deg sinc hardswish hardsigmoid gelu linalg_vector_norm",
    "has float32 constants",
    _is_double,
)
_fault("scatter_add scatter_reduce index_add", "has no kernel that accumulates in this dtype", _is_narrow)
_fault("index_put", "has no kernel that accumulates in this dtype", lambda call: call.accumulate and _is_narrow(call))
_fault(
    "linalg_vector_norm",
    "overlooks NaN, or drops dimensions",
    lambda call: math.isinf(call.ord) or (call.dim is None and call.keepdim),
)
_fault(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional",
    "is wrong in training",
    lambda call: call.training,
)
_fault("avg_pool2d avg_pool3d", "ignores divisor_override", lambda call: call.divisor_override is not None)
_fault("convolution", "fails for an output_padding as large as the stride", _pads_past_stride)
_fault(
    "replication_pad1d replication_pad2d replication_pad3d reflection_pad1d reflection_pad2d reflection_pad3d",
    "crops before it pads",
    lambda call: any(fakes.hint(each) < 0 for each in call.padding),
)
_fault("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", "filters otherwise")
_fault(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
    "ignores the scale factor",
    lambda call: hasattr(call, "self") and not call.align_corners and _scales_unevenly(call),
)
_fault("scatter scatter_add scatter_reduce", "needs a source of the index's shape", _scatters_part)
_fault("scatter_reduce", "is right only for sums and products", lambda call: call.reduce not in ("sum", "prod"))
_fault("scatter", "ignores reduce", lambda call: hasattr(call, "reduce"))
_fault("embedding_bag _embedding_bag _embedding_bag_forward_only", "can crash the runtime")
