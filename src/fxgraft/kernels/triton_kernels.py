"""Triton kernels, and the calls that launch them. Each computes in float32 and returns contiguous tensors."""

# No `from __future__ import annotations`: Triton reads `tl.constexpr` as the function is defined.
import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.float32,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    inside, at = column < width, tl.program_id(0).to(tl.int64) * width + column
    both = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    rounded = both.to(total.dtype.element_ty)
    tl.store(total + at, rounded, inside)
    wide = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 0) / width + eps)
    result = wide * scale * tl.load(weight + column, inside, 0.0).to(tl.float32)
    tl.store(normed + at, result.to(normed.dtype.element_ty), inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    width, normed, total = x.shape[-1], x.new_empty(x.shape), x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    inputs = x.contiguous(), residual.contiguous(), weight.contiguous()
    with torch.cuda.device_of(x):
        _add_rms_norm[(x.numel() // width,)](
            *inputs, normed, total, eps, width, block, num_warps=min(max(block // 256, 1), 16)
        )
    return normed, total


@triton.jit
def _swiglu(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.int64,
    up_stride: tl.int64,
    width: tl.int32,
    block: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    wide = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    result = wide / (1 + tl.exp(-wide)) * tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, result.to(out.dtype.element_ty), inside)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Two halves of one projection are read where they lie."""
    width, out = gate.shape[-1], gate.new_empty(gate.shape)
    gate, up = (_with_dense_rows(each).reshape(-1, width) for each in (gate, up))
    with torch.cuda.device_of(out):
        _swiglu[len(gate), triton.cdiv(width, _BLOCK)](gate, up, out, gate.stride(0), up.stride(0), width, _BLOCK)
    return out


@triton.jit
def _row(start: tl.tensor, strides: tl.tuple, sizes: tl.tuple, row: tl.tensor) -> tl.tensor:
    inner, middle, outer = row % sizes[2], row // sizes[2] % sizes[1], row // sizes[2] // sizes[1]
    return start + outer * strides[0] + middle * strides[1] + inner * strides[2]


@triton.jit
def _rope(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    sizes: tl.tuple,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    inside, low = column < width, column < width // 2
    own = _row(x, x_strides, sizes, row)
    partner = tl.load(own + tl.where(low, column + width // 2, column - width // 2), inside, 0.0).to(tl.float32)
    cosine = tl.load(_row(cos, cos_strides, sizes, row) + column, inside, 0.0).to(tl.float32)
    sine = tl.load(_row(sin, sin_strides, sizes, row) + column, inside, 0.0).to(tl.float32)
    result = tl.load(own + column, inside, 0.0).to(tl.float32) * cosine + tl.where(low, -partner, partner) * sine
    tl.store(out + row * width + column, result.to(out.dtype.element_ty), inside)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For up to four dimensions. A transposed `x` and tables that broadcast are read where they lie."""
    width, out = x.shape[-1], x.new_empty(x.shape)
    shape = (1,) * (4 - x.dim()) + tuple(x.shape)
    inputs = [_with_dense_rows(each.expand(shape)) for each in (x, cos, sin)]
    strides = [each.stride()[:3] for each in inputs]
    with torch.cuda.device_of(x):
        _rope[(x.numel() // width,)](*inputs, out, *strides, shape[:3], width, triton.next_power_of_2(width))
    return out


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
