"""The Triton kernel for `add_rms_norm`. It computes in float32, and its results are contiguous."""

# No `from __future__ import annotations`: Triton reads `tl.constexpr` as the function is defined.
import torch
import triton
import triton.language as tl
from torch import Tensor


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
    """Launch the kernel, with one program for each row."""
    width, normed, total = x.shape[-1], x.new_empty(x.shape), x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    inputs = x.contiguous(), residual.contiguous(), weight.contiguous()
    with torch.cuda.device_of(x):
        _add_rms_norm[(x.numel() // width,)](
            *inputs, normed, total, eps, width, block, num_warps=min(max(block // 256, 1), 16)
        )
    return normed, total
