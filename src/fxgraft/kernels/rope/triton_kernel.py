"""The Triton kernel for `rope`. It computes in float32, and its results are contiguous."""

# No `from __future__ import annotations`: Triton reads `tl.constexpr` as the function is defined.
import torch
import triton
import triton.language as tl
from torch import Tensor

from fxgraft.kernels.row_kernels import with_dense_rows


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
    """Launch the kernel, for up to four dimensions. Transposed and broadcast inputs are read where they lie."""
    width, out = x.shape[-1], x.new_empty(x.shape)
    shape = (1,) * (4 - x.dim()) + tuple(x.shape)
    inputs = [with_dense_rows(tensor.expand(shape)) for tensor in (x, cos, sin)]
    strides = [tensor.stride()[:3] for tensor in inputs]
    with torch.cuda.device_of(x):
        _rope[(x.numel() // width,)](*inputs, out, *strides, shape[:3], width, triton.next_power_of_2(width))
    return out
