"""Matrix products, attention, norms, convolutions and pooling. These pick the runtime's fused kernels themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import CONTRIB, Builder, Value, wide
from fxgraft.delegates.onnx.converters.reductions import average
from fxgraft.delegates.onnx.converters.shapes import slice_
from fxgraft.delegates.onnx.converters.table import converts, require, static


def _untransposed(g: Builder, x: Value) -> tuple[Value, int]:
    """A product reads a transposed matrix where it lies. Gives the operand, and 1 if it is to be transposed."""
    if x.op_type != "Transpose" or x.attributes["perm"][-2] != len(x.attributes["perm"]) - 1:
        return x, 0
    rank = len(x.attributes["perm"])
    return g.permute(x, [*range(rank - 2), rank - 1, rank - 2]), 1


def _gemm(g: Builder, a: Value, b: Value, *bias: Value) -> Value:
    (a, a_transposed), (b, b_transposed) = _untransposed(g, a), _untransposed(g, b)
    return g.Gemm(a, b, *bias, transA=a_transposed, transB=b_transposed)


def _batched(g: Builder, a: Value, b: Value, scale: float = 1.0) -> Value:
    source, transposed = _untransposed(g, b)
    if wide(a.dtype) == torch.float32 and (transposed or scale != 1):
        return g.FusedMatMul(a, source, transB=transposed, alpha=float(scale), domain=CONTRIB)
    return g.MatMul(a, b) if scale == 1 else g.MatMul(a, b) * scale


@converts("mm bmm mv dot")
def product(g: Builder, a: Value, b: Value) -> Value:
    # Torch has kernels of its own for it, which read half as much memory as a cast of the weights would write.
    require(a.dtype != torch.bfloat16, "for other dtypes, as the runtime has no kernel for bfloat16")
    if not a.dtype.is_floating_point or b.rank == 1:
        return g.MatMul(a, b)
    return _gemm(g, a, b) if a.rank == 2 else _batched(g, a, b)


@converts("addmm baddbmm addmv")
def add_product(g: Builder, bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    static(beta, alpha)
    require(a.dtype.is_floating_point and alpha != 0, "for floating point and an alpha other than 0")
    if a.rank == b.rank == 2 and alpha == beta == 1:
        return _gemm(g, a, b, bias)
    scaled = _batched(g, a, b) if b.rank > 1 else g.MatMul(a, b)
    scaled = scaled if alpha == 1 else scaled * alpha
    return scaled if beta == 0 else scaled + (bias if beta == 1 else bias * beta)


def _repeat_heads(g: Builder, x: Value, query: Value) -> Value:
    if x.rank < 3 or x.shape[-3] in (1, query.shape[-3]):
        return x
    *batch, heads, length, width = x.sizes()
    repeated = g.Expand(g.Unsqueeze(x, [-3]), [g.int64(query.size(-3)) / heads, 1, 1])
    return replace(g.reshape(repeated, [*batch, -1, length, width]), shape=x.shape)


def _scores(g: Builder, query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None) -> Value:
    static(scale)
    transposed = g.permute(key, [*range(key.rank - 2), key.rank - 1, key.rank - 2])
    width: Any = query.size(-1)
    if scale is None and isinstance(width, Value):
        scores = _batched(g, query, transposed) / g.Sqrt(width.to(wide(query.dtype)))
    else:
        scores = _batched(g, query, transposed, 1 / math.sqrt(width) if scale is None else scale)
    if is_causal:
        rows, columns = (g.Range(g.int64(0), x.size(-2), 1) for x in (query, key))
        scores = g.where(columns > g.Unsqueeze(rows, [1]), -math.inf, scores)
    if mask is not None and mask.dtype == torch.bool:
        mask = g.where(mask, 0, g.tensor(-math.inf, scores.dtype))
    return scores if mask is None else scores + mask.to(scores.dtype)


def _lifted(g: Builder, scores: Value) -> tuple[Value, Value]:
    """A query that may attend to nothing gives zeros. Returns scores whose row for it is 0, and each row's factor."""
    is_blind = g.Equal(g.ReduceMax(scores, [-1]), -math.inf)
    floor = g.where(is_blind, 0, g.tensor(-math.inf, scores.dtype))
    return g.Max(scores, floor), (~is_blind).to(scores.dtype)


@converts("scaled_dot_product_attention")
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(not dropout_p, "without dropout")
    if enable_gqa:
        key, value = _repeat_heads(g, key, query), _repeat_heads(g, value, query)
    scores, factor = _lifted(g, _scores(g, query, key, attn_mask, is_causal, scale))
    return g.MatMul(g.Softmax(scores, axis=-1), value) * factor


@converts("_scaled_dot_product_flash_attention_for_cpu")
def attention_for_training(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    require(not dropout_p, "without dropout")
    scores, factor = _lifted(g, _scores(g, query, _repeat_heads(g, key, query), attn_mask, is_causal, scale))
    powers = g.Exp(scores - (highest := g.ReduceMax(scores, [-1])))
    total = g.ReduceSum(powers, [-1])
    result = g.MatMul(powers, _repeat_heads(g, value, query)) * (factor / total)
    return [result, g.Squeeze((highest + g.Log(total)) * factor, [-1])]


def _affine(
    g: Builder, weight: Value | None, bias: Value | None, shape: Sequence[Any], dtype: torch.dtype
) -> list[Value]:
    """A norm's weight and bias, with ones and zeros for those that it lacks."""
    pairs = (weight, 1), (bias, 0)
    return [g.Expand(g.tensor(default, dtype), shape) if x is None else x.to(dtype) for x, default in pairs]


def _statistics(g: Builder, x: Value, axes: Sequence[int], count: Any, eps: float) -> tuple[Value, Value]:
    """The mean, and the reciprocal of the standard deviation."""
    require(count != 1, "for rows of several elements")
    x = x.widened()
    mean = average(g, x, axes, True, count).to(x.dtype)
    centred = x - mean
    return mean, g.Reciprocal(g.Sqrt(average(g, centred * centred, axes, True, count).to(x.dtype) + eps))


@converts("native_layer_norm")
def layer_norm(
    g: Builder, x: Value, shape: Sequence[Any], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    static(eps)
    mean, scale = _statistics(g, x, list(range(x.rank - len(shape), x.rank)), math.prod(shape), eps)
    weight, bias = _affine(g, weight, bias, shape, mean.dtype)
    if mean.dtype != torch.float32 or "LayerNormalization" in g.inexact:
        return [(x - mean) * scale * weight + bias, mean, scale]
    return [g.LayerNormalization(x, weight, bias, axis=-len(shape), epsilon=float(eps)), mean, scale]


@converts("rms_norm")
def rms_norm(g: Builder, x: Value, shape: Sequence[Any], weight: Value | None = None, eps: Any = None) -> Value:
    static(eps)
    require(weight is None or weight.dtype == x.dtype, "for a weight of the input's dtype")
    square = g.ReduceMean(x * x, list(range(-len(shape), 0)))
    scale = g.Reciprocal(g.Sqrt(square + (torch.finfo(square.dtype).eps if eps is None else eps)))
    return x * scale if weight is None else x * scale * weight


@converts("native_group_norm")
def group_norm(
    g: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Any,
    channels: Any,
    area: Any,
    groups: int,
    eps: float,
) -> list[Value]:
    static(eps)
    members = channels / groups if isinstance(channels, Value) else channels // groups
    grouped = g.reshape(x, [batch, groups, members, area])
    mean, scale = _statistics(g, grouped, [2, 3], members * area, eps)
    bias = g.Expand(g.tensor(-0.0, mean.dtype), [channels]) if bias is None else bias  # Adding it changes nothing.
    weight, bias = (g.reshape(vector, [groups, -1, 1]) for vector in _affine(g, weight, bias, [channels], mean.dtype))
    result = grouped * (scale * weight) + (bias - mean * (scale * weight))
    return [g.reshape(result, x.sizes()), g.Squeeze(mean, [2, 3]), g.Squeeze(scale, [2, 3])]


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    g: Builder, x: Value, weight: Value | None, bias: Value | None, mean: Value, var: Value, momentum: float, eps: float
) -> list[Value | None]:
    static(eps)
    weight, bias = _affine(g, weight, bias, mean.sizes(), wide(x.dtype))
    # The node's epsilon is a float32 attribute, so it is added here.
    return [g.BatchNormalization(x, weight, bias, mean, var + eps, epsilon=0.0), None, None]


def _spatial(count: int, *options: Sequence[int] | int) -> list[list[int]]:
    """Torch lets one number stand for all spatial dimensions."""
    lists = [[option] if isinstance(option, int) else list(option) for option in options]
    static(*(number for numbers in lists for number in numbers))
    return [numbers * count if len(numbers) == 1 else numbers for numbers in lists]


@converts("convolution")
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    static(groups)
    require(x.dtype.is_floating_point, "for floating point")
    stride, padding, dilation, output_padding = _spatial(x.rank - 2, stride, padding, dilation, output_padding)
    operands = [x, weight] if bias is None else [x, weight, bias]
    options = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups}
    if not transposed:
        return g.Conv(*operands, **options)
    require(x.dtype.itemsize >= 4, "in full precision, as torch rounds each partial sum")
    require(all(map(int.__lt__, output_padding, stride)), "for an output_padding below the stride")
    return g.ConvTranspose(*operands, **options, output_padding=output_padding)


def _max_pool(
    count: int,
    g: Builder,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    """The runtime's `MaxPool` overlooks NaN and -inf, so this takes the maximum of shifted slices."""
    require(x.dtype.is_floating_point, "for floating point")
    options = _spatial(count, kernel_size, stride or kernel_size, padding, dilation)
    result = x
    for dim, (size, step, pad, gap) in enumerate(zip(*options, strict=True), start=x.rank - count):
        reach = gap * (size - 1)
        room = x.size(dim) + 2 * pad - reach  # The number of places at which a window may start.
        extra = step - 1 if ceil_mode else 0
        if extra:  # A window may hang over the end, but must not start in the padding.
            room = g.Min(g.int64(room + extra), x.size(dim) + pad)
        if pad or extra:
            result = g.Pad(result, [pad, pad + extra], -math.inf, [dim])
        result = g.Max(*(slice_(g, result, dim, start, start + room, step) for start in range(0, reach + 1, gap)))
    return [result, None]


def _average_pool(
    count: int,
    g: Builder,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(x.dtype.is_floating_point and x.rank == count + 2, "for a batch in floating point")
    size, step, pad = _spatial(count, kernel_size, stride or kernel_size, padding)
    spans = zip(x.shape[2:], size, step, pad, strict=True)
    hangs_over = ceil_mode and any((length + 2 * p - k) % s != 0 for length, k, s, p in spans)
    require(not hangs_over and divisor_override is None, "for whole windows, without divisor_override")
    return g.AveragePool(x, kernel_shape=size, strides=step, pads=pad * 2, count_include_pad=int(count_include_pad)) + 0


@converts("_adaptive_avg_pool2d")
def adaptive_average_pool(g: Builder, x: Value, output_size: Sequence[int]) -> Value:
    static(*output_size, x.size(-2), x.size(-1))
    window, rests = zip(*map(divmod, x.shape[-2:], output_size), strict=True)
    require(not any(rests), "for windows of one size")
    return _average_pool(2, g, x, window)


for _count in (2, 3):
    converts(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    converts(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
