"""Attention in plain ops.

As in torch's fused kernels, half precision is computed in float32 and a query that may attend to nothing gives zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft._torch.operators import OpOverload, find_packet
from fxgraft._torch.sdpa import PUBLIC
from fxgraft.graph.values import sizes, widened


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = repeat_heads(key, query), repeat_heads(value, query)
    scores, blind = _scores(query, key, attn_mask, is_causal, scale)
    weights = scores.softmax(-1)
    if dropout_p:
        weights = F.dropout(weights, dropout_p)
    return _zero_rows(weights @ widened(value), blind).to(query.dtype)


def _fused_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scores, blind = _scores(query, repeat_heads(key, query), attn_mask, is_causal, scale)
    result = _zero_rows(scores.softmax(-1) @ widened(repeat_heads(value, query)), blind)
    highest = scores.amax(-1, keepdim=True)
    log_sum = highest + (scores - highest).exp().sum(-1, keepdim=True).log()
    return result.to(query.dtype), _zero_rows(log_sum, blind).squeeze(-1)


def _fused_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    keys, values, grad = widened(repeat_heads(key, query)), widened(repeat_heads(value, query)), widened(grad_out)
    scores, blind = _scores(query, keys, attn_mask, is_causal, scale)
    weights = _zero_rows((scores - logsumexp.unsqueeze(-1)).exp(), blind)
    grad_scores = weights * (grad @ values.mT - (grad * widened(out)).sum(-1, keepdim=True)) * _scale(query, scale)
    return (
        (grad_scores @ keys).to(query.dtype),
        _sum_heads(grad_scores.mT @ widened(query), key),
        _sum_heads(weights.mT @ grad, value),
    )


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """Return the masked scores, and which rows the mask covers wholly. Those are left unmasked, to keep NaN out."""
    scores = widened(query) @ widened(key).mT * _scale(query, scale)
    bias = None if mask is None else _as_bias(mask, scores.dtype)
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        causal = _as_bias(columns <= rows.unsqueeze(-1), scores.dtype)
        bias = causal if bias is None else bias + causal
    if bias is None or mask is None:
        return (scores if bias is None else scores + bias), None
    blind = (bias == -math.inf).all(-1, keepdim=True)
    return scores + _zero_rows(bias, blind), blind


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    allowed, barred = (torch.scalar_tensor(bias, dtype=dtype, device=mask.device) for bias in (0, -math.inf))
    return torch.where(mask, allowed, barred)


def _zero_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else torch.where(rows, 0.0, x)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Give a key or value a head for each of the query's, unless it has one for them all."""
    return x if x.dim() >= 3 and sizes(x.shape)[-3] == 1 else expand_heads(x, query)


def expand_heads(x: Tensor, query: Tensor) -> Tensor:
    """Give a key or value a head for each of the query's, each of its own serving a run of those."""
    if x.dim() < 3 or query.dim() < 3 or sizes(query.shape)[-3] in (1, sizes(x.shape)[-3]):
        return x
    *batch, heads, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, heads, query.shape[-3] // heads, length, width).flatten(-4, -3)


def _sum_heads(grad: Tensor, x: Tensor) -> Tensor:
    if sizes(grad.shape)[-3] != sizes(x.shape)[-3]:
        grad = grad.unflatten(-3, (x.shape[-3], -1)).sum(-3)
    return grad.to(x.dtype)


def _fused(suffix: str) -> OpOverload:
    return find_packet(f"aten::_scaled_dot_product_flash_attention_for_cpu{suffix}").default  # type: ignore[union-attr]


DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    PUBLIC: attention,
    _fused(""): _fused_forward,
    _fused("_backward"): _fused_backward,
}
"""The public op, and the two that autograd turns it into on a CPU."""
