"""The op `swiglu`, and the rule that puts it at its pattern on a GPU."""

from __future__ import annotations

from torch import Tensor

from fxgraft import patterns
from fxgraft.graph.values import sizes
from fxgraft.kernels.row_kernels import fit_a_row_kernel, rule_on_a_gpu
from fxgraft.ops import op
from fxgraft.rewrite import Rule


@op("fxgraft::swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    return patterns.swiglu(gate, up).contiguous()


def fits(gate: Tensor, up: Tensor) -> bool:
    """Return whether the Triton kernel takes these arguments. It broadcasts nothing."""
    return fit_a_row_kernel(gate, up) and sizes(gate.shape) == sizes(up.shape)


def triton_rule() -> Rule:
    """Return the rule. This imports Triton."""
    from fxgraft.kernels.swiglu import triton_kernel

    return rule_on_a_gpu(patterns.swiglu, swiglu, triton_kernel.swiglu, fits)
