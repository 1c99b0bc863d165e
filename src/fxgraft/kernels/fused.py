"""Ops for three library patterns, with Triton kernels as candidates on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxgraft import patterns
from fxgraft.graph.values import sizes
from fxgraft.ops import Op, op
from fxgraft.rewrite import Rule

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_ROW = 1 << 15
"""A program holds a whole row."""


@op("fxgraft::add_rms_norm")
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = patterns.add_rms_norm(x, residual, weight, eps)
    return normed.contiguous(), total.contiguous()


@op("fxgraft::swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return patterns.swiglu(gate, up).contiguous()


@op("fxgraft::rope")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return patterns.rope(x, cos, sin).contiguous()


def _are_alike(first: Tensor, *others: Tensor) -> bool:
    width = sizes(first.shape)[-1] if first.dim() else None
    same = all((each.dtype, each.device) == (first.dtype, first.device) for each in others)
    return same and first.dtype in _DTYPES and isinstance(width, int) and 0 < width <= _WIDEST_ROW


def _fits_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> bool:
    shape = sizes(x.shape)
    return _are_alike(x, residual, weight) and sizes(residual.shape) == shape and sizes(weight.shape) == shape[-1:]


def _fits_swiglu(gate: Tensor, up: Tensor) -> bool:
    return _are_alike(gate, up) and sizes(gate.shape) == sizes(up.shape)


def _fits_rope(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    def spreads(table: Tensor) -> bool:
        pairs = zip(sizes(table.shape)[::-1], sizes(x.shape)[::-1], strict=False)
        return table.dim() <= x.dim() and all(own in (1, wanted) for own, wanted in pairs)

    return _are_alike(x, cos, sin) and x.dim() <= 4 and x.shape[-1] % 2 == 0 and spreads(cos) and spreads(sin)


FITS: dict[Op, Callable[..., bool]] = {add_rms_norm: _fits_norm, swiglu: _fits_swiglu, rope: _fits_rope}


def triton_rules() -> list[Rule]:
    """Rules that put ops with Triton kernels at the `add_rms_norm`, `swiglu` and `rope` sites on a GPU.

    Under `tune`, each kernel runs only where it is faster than the op's spelled-out form.
    """
    from fxgraft.kernels import triton_kernels

    rules = []
    for fused, fits in FITS.items():
        name = fused.name.partition("::")[2]
        if not fused.kernels:
            fused.kernel("cuda", name="spelled out")(fused.reference)
            fused.kernel("cuda", when=fits, name="triton")(getattr(triton_kernels, name))
        rules.append(Rule(getattr(patterns, name), fused, when=_on_a_gpu(fits)))
    return rules


def _on_a_gpu(fits: Callable[..., bool]) -> Callable[..., bool]:
    def when(*args: Any) -> bool:
        return args[0].is_cuda and fits(*args)

    return when
