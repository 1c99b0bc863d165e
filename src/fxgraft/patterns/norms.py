"""Norms over the last dimension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft.graph.values import widened
from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.pattern import Spelling, example_tensor

X, WEIGHT = example_tensor(2, 3, 8), example_tensor(8)


def _mean_square(x: Tensor) -> Tensor:
    return x.pow(2).mean(-1, keepdim=True)


def _rms(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Llama, Mistral, Qwen, T5, OLMo, Gemma."""
    h = widened(x)
    return weight * (h * torch.rsqrt(_mean_square(h) + eps)).to(x.dtype)


def _rms_divided(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * (x / torch.sqrt(_mean_square(x) + eps))


def _rms_reciprocal(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * (x * (1 / torch.sqrt(_mean_square(x) + eps)))


def _rms_reciprocal_op(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * (x * torch.sqrt(_mean_square(x) + eps).reciprocal())


def _rms_weight_first(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * x * torch.rsqrt(_mean_square(x) + eps)


def _rms_weight_first_divided(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * x / torch.sqrt(_mean_square(x) + eps)


def _rms_scales_joined(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (torch.rsqrt(_mean_square(x) + eps) * weight)


def _rms_summed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * (x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + eps))


def _rms_fused(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _rms_fused_then_weight(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None, eps) * weight


def _default_eps(x: Tensor) -> float:
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps


def _after_sum(norm: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = residual + x
        return norm(total, weight, eps), total

    return add_rms_norm


def _sum_and_fused_default(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + x
    return F.rms_norm(total, total.shape[-1:], weight), total


_RMS = (
    _rms,
    _rms_divided,
    _rms_reciprocal,
    _rms_reciprocal_op,
    _rms_weight_first,
    _rms_weight_first_divided,
    _rms_scales_joined,
    _rms_summed,
)
_RMS_FUSED = (_rms_fused, _rms_fused_then_weight)
_ROOTS = [("aten::rsqrt",), ("aten::sqrt",)]

rms_norm = LibraryPattern(
    "rms_norm",
    [
        *_RMS,
        *(Spelling(each, fused=True) for each in _RMS_FUSED),
        Spelling(
            lambda x, weight: F.rms_norm(x, x.shape[-1:], weight),
            example=(X, WEIGHT),
            arguments=lambda x, weight: (x, weight, _default_eps(x)),
            fused=True,
        ),
    ],
    (X, WEIGHT, 1e-5),
    _ROOTS,
)

add_rms_norm = LibraryPattern(
    "add_rms_norm",
    [
        *map(_after_sum, _RMS),
        *(Spelling(_after_sum(each), fused=True) for each in _RMS_FUSED),
        Spelling(
            _sum_and_fused_default,
            example=(X, X, WEIGHT),
            arguments=lambda x, residual, weight: (x, residual, weight, _default_eps(x)),
            fused=True,
        ),
    ],
    (X, X, WEIGHT, 1e-5),
    _ROOTS,
)


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)


def _two_passes(x: Tensor) -> tuple[Tensor, Tensor]:
    return _centred(x), _mean_square(_centred(x))


def _by_var(x: Tensor) -> tuple[Tensor, Tensor]:
    return _centred(x), x.var(-1, keepdim=True, correction=0)


def _by_var_mean(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=0)
    return x - mean, variance


def _layer_norm(moments: Callable[..., tuple[Tensor, Tensor]], scale: Callable[..., Tensor], biased: bool) -> Spelling:
    def with_bias(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return without_bias(x, weight, eps) + bias

    def without_bias(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        centred, variance = moments(x)
        return scale(centred, variance + eps, weight)

    return Spelling(with_bias, applies=_is_bias) if biased else _no_bias(without_bias)


def _is_bias(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> bool:
    """A residual that is added after a norm is no part of it."""
    return bias.dim() <= weight.dim()


def _no_bias(function: Callable[..., Tensor], **options: Any) -> Spelling:
    return Spelling(function, (X, WEIGHT, 1e-5), lambda x, weight, eps: (x, weight, None, eps), **options)


def _layer_norm_fused(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


_MOMENTS = (_two_passes, _by_var, _by_var_mean)
_SCALINGS = (
    lambda centred, variance, weight: weight * (centred * torch.rsqrt(variance)),
    lambda centred, variance, weight: weight * (centred / torch.sqrt(variance)),
    lambda centred, variance, weight: weight * centred / torch.sqrt(variance),
    lambda centred, variance, weight: weight * centred * torch.rsqrt(variance),
)

layer_norm = LibraryPattern(
    "layer_norm",
    [
        Spelling(_layer_norm_fused, fused=True),
        _no_bias(lambda x, weight, eps: F.layer_norm(x, x.shape[-1:], weight, None, eps), fused=True),
        *(_layer_norm(each, scale, biased) for biased in (True, False) for each in _MOMENTS for scale in _SCALINGS),
    ],
    (X, WEIGHT, WEIGHT, 1e-5),
    [("aten::sub", "aten::mean"), ("aten::var_mean",)],
)
