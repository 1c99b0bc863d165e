"""Decompositions for the calls in `faults.py` that torch has none for. One may call the op that it repairs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch.operators import OpOverload
from fxgraft.graph.values import widened

aten = torch.ops.aten


def _extreme(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def with_nan(x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
        dims = list(dim) or list(range(x.dim()))
        has_nan = x.isnan().to(x.dtype).sum(dims, keepdim) > 0
        return torch.where(has_nan, math.nan, op(x, dims, keepdim))

    return with_nan


def _place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def of_first_nan(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        is_nan = x.isnan().to(torch.int32)
        has_nan = is_nan.to(torch.float32).sum(dim, keepdim) > 0
        return torch.where(has_nan, is_nan.argmax(dim, keepdim), op(x, dim, keepdim))

    return of_first_nan


def _both(extreme: Callable[..., Tensor], place: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, dim, keepdim=False: (extreme(x, [dim], keepdim), place(x, dim, keepdim))


def _cast_first(op: OpOverload) -> Callable[..., Tensor]:
    def cast_first(x: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
        x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
        return op(x, *args, **kwargs) if x.dim() else x

    return cast_first


def _in_float32(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(widened(x))


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = 1 + x
    return torch.where((rounded == 1) | (x == math.inf), x, rounded.log() * (x / (rounded - 1)))


def _remainder(x: Any, y: Any) -> Tensor:
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _divide(x: Any, y: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode != "floor" or torch.result_type(x, y).is_floating_point:
        return NotImplemented
    return torch.floor_divide(x, y)


REPAIRS: dict[OpOverload, Callable[..., Any]] = {
    aten.amax.default: _extreme(torch.amax),
    aten.amin.default: _extreme(torch.amin),
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.argmax.default: _place(torch.argmax),
    aten.argmin.default: _place(torch.argmin),
    aten.max.dim: _both(torch.amax, torch.argmax),
    aten.min.dim: _both(torch.amin, torch.argmin),
    aten.sign.default: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.copy.default: lambda x, src, non_blocking=False: src.to(x.dtype).expand(x.shape).clone(),
    aten.squeeze.dim: lambda x, dim: aten.alias(x) if x.dim() == 0 or x.shape[dim] != 1 else NotImplemented,
    aten.log1p.default: _in_float32(_log1p),
    aten.expm1.default: _in_float32(lambda x: (x / 2).tanh() * (x.exp() + 1)),
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor), _remainder),
    aten.div.Tensor_mode: _divide,
    **{op: _cast_first(op) for op in (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)},
}
