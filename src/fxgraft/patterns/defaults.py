"""The rules that turn a spelled-out pattern into the op that stock PyTorch has for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft import patterns
from fxgraft.graph.values import sizes
from fxgraft.rewrite import Pattern, Rule

aten = torch.ops.aten

_WIDEST_VECTOR = 16


class DefaultRule(Rule):
    built_in = True

    def __init__(self, pattern: Pattern, replacement: Callable[..., Any], op: Any) -> None:
        super().__init__(pattern, replacement)
        self.op = op

    def __reduce__(self) -> tuple[Any, ...]:
        return _default_rule, (self.name,)


def default_rules() -> list[Rule]:
    """A new list of the rules that a `Backend` runs unless it is given others."""
    return [
        DefaultRule(patterns.layer_norm, _layer_norm, aten.native_layer_norm.default),
        DefaultRule(patterns.rms_norm, _rms_norm, aten.rms_norm.default),
        DefaultRule(patterns.gelu_tanh, _gelu_tanh, aten.gelu.default),
        DefaultRule(patterns.attention, _attention, aten.scaled_dot_product_attention.default),
    ]


def _default_rule(name: str) -> Rule:
    return next(each for each in default_rules() if each.name == name)


def _is_one_row(x: Tensor, *parameters: Tensor | None) -> bool:
    return all(each is None or sizes(each.shape) == sizes(x.shape)[-1:] for each in parameters)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not _is_one_row(x, weight):
        return F.rms_norm(x, x.shape[-1:], None, eps) * weight
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return F.rms_norm(x.to(dtype), x.shape[-1:], weight.to(dtype), eps)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if not _is_one_row(x, weight, bias):
        scaled = F.layer_norm(x, x.shape[-1:], None, None, eps) * weight
        return scaled if bias is None else scaled + bias
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return F.layer_norm(x.to(dtype), x.shape[-1:], weight.to(dtype), None if bias is None else bias.to(dtype), eps)


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x.to(torch.result_type(x, 0.5)), approximate="tanh")


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    rank = max(each.dim() for each in (query, key, value, mask) if each is not None)
    # The fused kernels take four dimensions and one dtype.
    dtype = functools.reduce(torch.promote_types, (query.dtype, key.dtype, value.dtype))
    query, key, value = (each.to(dtype)[(None,) * (max(rank, 4) - each.dim())] for each in (query, key, value))
    grouped = sizes(key.shape)[-3] != sizes(query.shape)[-3] != 1
    if isinstance(scale, torch.SymFloat):  # The fused op would fix the size that it comes from.
        query, scale = query * scale, 1.0
    if mask is None:
        length = sizes(key.shape)[-2]
        # With no mask and fewer keys than a vector holds, the CPU's kernel turns a row of NaN into zeros.
        short = query.is_cpu and not (isinstance(length, int) and length >= _WIDEST_VECTOR)
        mask = query.new_zeros(1, key.shape[-2]) if short else None
        result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)
        return result[(0,) * (4 - rank)]
    mask = mask[(None,) * (query.dim() - mask.dim())]
    highest = mask.amax(-1, keepdim=True)
    if mask.dtype.itemsize == 2:
        # In half precision a large mask swallows the scores of a row that it covers wholly. The fused op adds in
        # float32, where it would not.
        query = torch.where(highest > -32 / torch.finfo(mask.dtype).eps, query, 0)
    mask = mask if mask.dtype == torch.float32 and query.dtype != torch.float64 else mask.to(query.dtype)
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)
    # For a row that is masked wholly with -inf, the fused op gives 0 and the spelled-out form NaN.
    return torch.where(highest == -math.inf, math.nan, result)[(0,) * (4 - rank)]
