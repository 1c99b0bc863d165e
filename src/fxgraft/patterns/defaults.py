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
from fxgraft.graph.traits import aten
from fxgraft.graph.values import sizes, widened
from fxgraft.lower.attention import expand_heads
from fxgraft.patterns.activations import gelu_fused
from fxgraft.patterns.folding import is_coarse, score_bound
from fxgraft.rewrite import Pattern, Rule

_NEXT_TO_NOTHING = torch.finfo(torch.float16).tiny


class DefaultRule(Rule):
    built_in = True

    def __init__(self, pattern: Pattern, replacement: Callable[..., Any], op: Any) -> None:
        super().__init__(pattern, replacement)
        self.op = op

    def for_delegates(self) -> DefaultRule:
        """Return a copy that brings in only torch's own ops, so that it cuts no offloaded block in two."""
        rule = DefaultRule(self.pattern, self.replacement, self.op)
        rule.aten_only = True
        return rule

    def __reduce__(self) -> tuple[Any, ...]:
        return _default_rule, (self.name,)


def default_rules() -> list[Rule]:
    """Return a new list of the rules that a `Backend` runs unless it is given others.

    >>> fg.default_rules()
    [Rule('layer_norm'), Rule('rms_norm'), Rule('gelu_tanh'), Rule('attention')]
    """
    return [
        DefaultRule(patterns.layer_norm, _layer_norm, aten.native_layer_norm.default),
        DefaultRule(patterns.rms_norm, _rms_norm, aten.rms_norm.default),
        DefaultRule(patterns.gelu_tanh, gelu_fused, aten.gelu.default),
        DefaultRule(patterns.attention, _attention, aten.scaled_dot_product_attention.default),
    ]


def _default_rule(name: str) -> Rule:
    return next(rule for rule in default_rules() if rule.name == name)


def _is_one_row(x: Tensor, *parameters: Tensor | None) -> bool:
    return all(parameter is None or sizes(parameter.shape) == sizes(x.shape)[-1:] for parameter in parameters)


def _common_dtype(*tensors: Tensor | None) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors if tensor is not None))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.to(_common_dtype(x, weight))
    if not _is_one_row(x, weight):
        return F.rms_norm(widened(x), x.shape[-1:], None, eps) * weight
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    x = x.to(_common_dtype(x, weight, bias))
    if not _is_one_row(x, weight, bias):
        scaled = F.layer_norm(widened(x), x.shape[-1:], None, None, eps) * weight
        return scaled if bias is None else scaled + bias
    return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), None if bias is None else bias.to(x.dtype), eps)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    rank = max(tensor.dim() for tensor in (query, key, value, mask) if tensor is not None)
    # The fused kernels take four dimensions and one dtype. cuDNN would misread a mask of another.
    dtype = _common_dtype(query, key, value, mask)
    query, key, value = (_with_rank(tensor.to(dtype), max(rank, 4)) for tensor in (query, key, value))
    if isinstance(scale, torch.SymFloat):  # The fused op would fix the size that it comes from.
        query, key, value, scale = widened(query) * scale, widened(key), widened(value), 1.0
    elif scale <= 0:  # Some kernels find a row's highest score before they scale it.
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    reach, top = score_bound(query, key, scale), None
    if mask is not None:
        mask = _with_rank(mask, query.dim())
        top = mask.amax(-1, keepdim=True)
        query, mask = _round_scores_away(query, mask, top, reach)
        reach, mask = reach + top.abs(), mask.to(query.dtype)
    if not _can_share_heads(query, mask):
        key, value = expand_heads(key, query), expand_heads(value, query)
    grouped = sizes(key.shape)[-3] != sizes(query.shape)[-3] != 1
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)
    # Where a row's highest score is infinite a softmax gives NaN, and the fused kernels may give zeros.
    sound = (reach < math.inf) | (result.abs() > 0).any(-1, keepdim=True)
    result = torch.where(sound if top is None else sound & (top.abs() < math.inf), result, math.nan)
    return result.squeeze(tuple(range(4 - rank))) if rank < 4 else result


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() >= rank else _with_rank(x.unsqueeze(0), rank)


def _round_scores_away(query: Tensor, mask: Tensor, top: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Lose the scores of each row that a large mask covers wholly, as the model's sum does.

    The fused kernels add in float32, which keeps what half precision loses. A GPU's also multiply the sum by log2(e),
    which turns a row of the dtype's minimum into a row of `-inf`. `top` and `reach` bound each row's mask and scores.
    """
    if mask.dtype.itemsize > 2 and query.is_cpu:
        return query, mask
    # The bound is some ten times the largest score, and a sum loses what is below half a unit in its last place.
    covered = is_coarse(top) & (reach.nan_to_num(posinf=0) < widened(top).abs() * (4 * torch.finfo(mask.dtype).eps))
    # What is left of the query keeps its signs, which decide the score of an infinite key.
    query = torch.where(covered & (query.abs() < math.inf), query.clamp(-_NEXT_TO_NOTHING, _NEXT_TO_NOTHING), query)
    return query, mask if query.is_cpu else torch.where(covered, mask - top, mask)


def _can_share_heads(query: Tensor, mask: Tensor | None) -> bool:
    """Tell whether a fused kernel takes `enable_gqa`. On a GPU that needs half precision and no mask."""
    return query.is_cpu or (mask is None and query.dtype.itemsize == 2)
