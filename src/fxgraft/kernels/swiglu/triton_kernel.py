"""The Triton kernel for `swiglu`. It computes in float32, and its results are contiguous."""

# No `from __future__ import annotations`: Triton reads `tl.constexpr` as the function is defined.
import torch
import triton
import triton.language as tl
from torch import Tensor

from fxgraft.kernels.row_kernels import with_dense_rows

_BLOCK = 1024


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
    """Launch the kernel. Two halves of one projection are read where they lie."""
    width, out = gate.shape[-1], gate.new_empty(gate.shape)
    gate, up = (with_dense_rows(each).reshape(-1, width) for each in (gate, up))
    with torch.cuda.device_of(out):
        _swiglu[len(gate), triton.cdiv(width, _BLOCK)](gate, up, out, gate.stride(0), up.stride(0), width, _BLOCK)
    return out
