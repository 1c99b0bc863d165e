"""The op `add_rms_norm`, and the rule that puts it at its pattern on a GPU."""

from __future__ import annotations

from torch import Tensor

from fxgraft import patterns
from fxgraft.graph.values import sizes
from fxgraft.kernels.row_kernels import fit_a_row_kernel, rule_on_a_gpu
from fxgraft.ops import op
from fxgraft.rewrite import Rule


@op("fxgraft::add_rms_norm")
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of `x + residual`, and that sum."""
    normed, total = patterns.add_rms_norm(x, residual, weight, eps)
    return normed.contiguous(), total.contiguous()


def fits(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> bool:
    """Return whether the Triton kernel takes these arguments. It broadcasts nothing."""
    shape = sizes(x.shape)
    return (
        fit_a_row_kernel(x, residual, weight) and sizes(residual.shape) == shape and sizes(weight.shape) == shape[-1:]
    )


def triton_rule() -> Rule:
    """Return the rule. This imports Triton."""
    from fxgraft.kernels.add_rms_norm import triton_kernel

    return rule_on_a_gpu(patterns.add_rms_norm, add_rms_norm, triton_kernel.add_rms_norm, fits)
