"""Testing the installed runtime's kernels, once in a process.

The sweep shows a conversion to be right on one release, provider and CPU. The kernels here are approximations that
others replace: ONNX Runtime 1.23 gives 1 for the `Erf` of NaN, and its layer norm cancels for a row far from zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft._torch.fakes import untraced
from fxgraft.delegates.onnx.builder import Builder, Value
from fxgraft.delegates.onnx.session import Provider, Session

_SIZES = [0, 1e-17, 1e-4, 0.3, 0.5, 1, 2.5, 6, 20, 80, 100, 1e20, math.inf]
_EDGES = [*_SIZES, *(-size for size in _SIZES), math.nan]
_ROWS = [
    [4096 + step / 2 for step in range(8)],
    [0, -math.inf, -50, 3, 1, 2, 3, 4],
    [1, 2, math.nan, 4, 5, 6, 7, 8],
    [1, math.inf, 3, 4, 5, 6, 7, 8],
]
_UNARY = "Sqrt Reciprocal Exp Log Erf Sin Cos Tan Asin Acos Atan Tanh Asinh Acosh Atanh Round Relu"

_Probe = tuple[Callable[[Builder, Value], Value], Callable[[Tensor], Tensor], Sequence[object], float]
"""The node, torch's function, an input, and the absolute error that is allowed."""


def _unary(op_type: str) -> _Probe:
    return lambda g, x: g.node(op_type, x), getattr(torch, op_type.lower()), _EDGES, 1e-44


_PROBES: dict[str, _Probe] = {op_type: _unary(op_type) for op_type in _UNARY.split()} | {
    "Max": (lambda g, x: g.Max(x, 1), functools.partial(torch.clamp, min=1), _EDGES, 0),
    "Min": (lambda g, x: g.Min(x, 1), functools.partial(torch.clamp, max=1), _EDGES, 0),
    "Clip": (lambda g, x: g.Clip(x, -1, 1), F.hardtanh, _EDGES, 0),
    "Gelu": (lambda g, x: g.Gelu(x), F.gelu, _EDGES, 1e-6),
    "Softmax": (lambda g, x: g.Softmax(x, axis=-1), functools.partial(torch.softmax, dim=-1), _ROWS, 1e-37),
    "LayerNormalization": (
        lambda g, x: g.LayerNormalization(x, g.Expand(g.tensor(1, x.dtype), [8])),
        functools.partial(F.layer_norm, normalized_shape=[8]),
        _ROWS,
        1e-3,
    ),
}


def inexact_kernels(providers: Sequence[Provider]) -> frozenset[str]:
    """Return the ONNX ops whose float32 kernels do not give torch's result at edge values."""
    with untraced():
        return frozenset(op_type for op_type, probe in _PROBES.items() if not _agrees(probe, providers))


def _agrees(probe: _Probe, providers: Sequence[Provider]) -> bool:
    convert, reference, numbers, error = probe
    x, builder = torch.tensor(numbers, dtype=torch.float32, device="cpu"), Builder()
    model = builder.model([convert(builder, builder.input("input0", x.dtype, x.shape))])
    try:
        (result,) = Session(model.SerializeToString(), providers, 1, {})(x)
    except Exception:  # The runtime's errors have no base class of their own.
        return False
    return torch.allclose(result, reference(x.double()).float(), rtol=1e-5, atol=error, equal_nan=True)
