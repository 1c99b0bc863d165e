"""What the Triton kernels that work row by row have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxgraft.graph.values import sizes
from fxgraft.ops import Op
from fxgraft.rewrite import Pattern, Rule

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_ROW = 1 << 15
"""A program holds a whole row."""


def fit_a_row_kernel(first: Tensor, *others: Tensor) -> bool:
    """Return whether the tensors share a device and a float dtype, and the first one's rows have a fixed width."""
    width = sizes(first.shape)[-1] if first.dim() else None
    same = all((other.dtype, other.device) == (first.dtype, first.device) for other in others)
    return same and first.dtype in _DTYPES and isinstance(width, int) and 0 < width <= _WIDEST_ROW


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if its last dimension has gaps."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def rule_on_a_gpu(pattern: Pattern, fused: Op, kernel: Callable[..., Any], fits: Callable[..., bool]) -> Rule:
    """Return a rule that puts `fused` at each site on a GPU that `fits`. There `kernel` competes with the op's body."""
    if not fused.kernels:
        fused.kernel("cuda", name="spelled out")(fused.reference)
        fused.kernel("cuda", when=fits, name="triton")(kernel)

    def when(*args: Any) -> bool:
        return args[0].is_cuda and fits(*args)

    return Rule(pattern, fused, when=when)
