"""The op `rope`, and the rule that puts it at its pattern on a GPU."""

from __future__ import annotations

from torch import Tensor

from fxgraft import patterns
from fxgraft.graph.values import sizes
from fxgraft.kernels.row_kernels import fit_a_row_kernel, rule_on_a_gpu
from fxgraft.ops import op
from fxgraft.rewrite import Rule


@op("fxgraft::rope")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `x * cos + rotate_half(x) * sin`."""
    return patterns.rope(x, cos, sin).contiguous()


def fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether the Triton kernel takes these arguments. The tables may broadcast to `x`, but not `x` to them."""

    def broadcasts(table: Tensor) -> bool:
        pairs = zip(sizes(table.shape)[::-1], sizes(x.shape)[::-1], strict=False)
        return table.dim() <= x.dim() and all(own in (1, wanted) for own, wanted in pairs)

    is_even = fit_a_row_kernel(x, cos, sin) and x.shape[-1] % 2 == 0
    return is_even and x.dim() <= 4 and broadcasts(cos) and broadcasts(sin)


def triton_rule() -> Rule:
    """Return the rule. This imports Triton."""
    from fxgraft.kernels.rope import triton_kernel

    return rule_on_a_gpu(patterns.rope, rope, triton_kernel.rope, fits)
