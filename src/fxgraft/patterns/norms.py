"""Norms over the last dimension."""

from __future__ import annotations

import dataclasses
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
    """Compute RMSNorm as Llama, Mistral, Qwen, T5, OLMo and Gemma do."""
    h = widened(x)
    return weight * (h * torch.rsqrt(_mean_square(h) + eps)).to(x.dtype)


_MEAN_SQUARES: dict[Callable[[Tensor], Tensor], tuple[str, ...]] = {
    _mean_square: ("aten::mean",),
    lambda x: x.pow(2).sum(-1, keepdim=True) / x.shape[-1]: ("aten::div", "aten::sum"),
    lambda x: x.pow(2).sum(-1, keepdim=True) * (1 / x.shape[-1]): ("aten::mul", "aten::sum"),
}
_RMS_SCALINGS: dict[Callable[[Tensor, Tensor, Tensor], Tensor], tuple[str, ...]] = {
    lambda x, square, weight: weight * (x * square.rsqrt()): ("aten::rsqrt",),
    lambda x, square, weight: weight * (x / square.sqrt()): ("aten::div", "aten::sqrt"),
    lambda x, square, weight: weight * (x * (1 / square.sqrt())): ("aten::reciprocal", "aten::sqrt"),
    lambda x, square, weight: weight * (x * square.sqrt().reciprocal()): ("aten::reciprocal", "aten::sqrt"),
    lambda x, square, weight: weight * x * square.rsqrt(): ("aten::rsqrt",),
    lambda x, square, weight: weight * x / square.sqrt(): ("aten::div", "aten::sqrt"),
    lambda x, square, weight: x * (square.rsqrt() * weight): ("aten::rsqrt",),
    lambda x, square, weight: x * (weight / square.sqrt()): ("aten::div", "aten::sqrt"),
}
"""Each with an op that it has, and one which that reads."""


def _spelled_rms(mean_square: Callable[..., Tensor], scale: Callable[..., Tensor]) -> list[Spelling]:
    def with_eps(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return scale(x, mean_square(x) + eps, weight)

    def without_eps(x: Tensor, weight: Tensor) -> Tensor:
        return scale(x, mean_square(x), weight)

    needs = _MEAN_SQUARES[mean_square], _RMS_SCALINGS[scale]
    bare = [*needs, (needs[1][-1], needs[0][0])]
    return [
        Spelling(with_eps, needs=needs),
        Spelling(without_eps, (X, WEIGHT), lambda x, weight: (x, weight, 0.0), needs=bare),
    ]


def _rms_fused(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _rms_fused_then_weight(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None, eps) * weight


def _default_eps(x: Tensor) -> float:
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps


def _after_sum(norm: Spelling) -> Spelling:
    def with_eps(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = residual + x
        return norm.function(total, weight, eps), total

    def without_eps(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = residual + x
        return norm.function(total, weight), total

    def arguments(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Any, ...]:
        return x, residual, *norm.arguments(x, weight)[1:]  # type: ignore[misc]

    if norm.arguments is None:
        return dataclasses.replace(norm, function=with_eps)
    return dataclasses.replace(norm, function=without_eps, example=(X, X, WEIGHT), arguments=arguments)


_RMS = [
    Spelling(_rms),
    # The first of these is `_rms` without its casts, which a site may have anywhere.
    *[spelling for square in _MEAN_SQUARES for scale in _RMS_SCALINGS for spelling in _spelled_rms(square, scale)][1:],
    Spelling(_rms_fused, fused=True),
    Spelling(_rms_fused_then_weight, fused=True),
    Spelling(
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight),
        example=(X, WEIGHT),
        arguments=lambda x, weight: (x, weight, _default_eps(x)),
        fused=True,
    ),
]
_ROOTS = [("aten::rsqrt",), ("aten::sqrt",)]
rms_norm = LibraryPattern("rms_norm", _RMS, (X, WEIGHT, 1e-5), _ROOTS)
add_rms_norm = LibraryPattern("add_rms_norm", [*map(_after_sum, _RMS)], (X, X, WEIGHT, 1e-5), _ROOTS)
rms_norm.document("is RMSNorm over the last dimension. `eps` is 0 where the model adds none.")
add_rms_norm.document("is `(rms_norm(x + residual), x + residual)`. Put its rule before one on `rms_norm`.")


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
    """Return whether `bias` is one. A residual that is added after a norm is no part of it."""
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
        Spelling(
            lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], None, None, eps) * weight + bias,
            applies=_is_bias,
            fused=True,
        ),
        _no_bias(lambda x, weight, eps: F.layer_norm(x, x.shape[-1:], None, None, eps) * weight, fused=True),
        *(_layer_norm(stats, scale, biased) for biased in (True, False) for stats in _MOMENTS for scale in _SCALINGS),
    ],
    (X, WEIGHT, WEIGHT, 1e-5),
    [("aten::sub", "aten::mean"), ("aten::var_mean",)],
)
layer_norm.document("is LayerNorm over the last dimension. `bias` may be None.")
