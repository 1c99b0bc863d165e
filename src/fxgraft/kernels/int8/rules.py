"""`fg.int8_rules`: linear layers whose weights are rounded to int8, with one scale for each output."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft import patterns
from fxgraft.graph.values import widened
from fxgraft.kernels import native
from fxgraft.kernels.fastest import Fastest
from fxgraft.ops import op
from fxgraft.ops.prepare import prepare
from fxgraft.rewrite import Pattern, Rule
from fxgraft.rewrite.pattern import Spelling, example_tensor

_PANEL, _DEPTHS = 32, 4
_TOLERANCE = 0.1
"""Rounding costs about 0.01 of a result on most weights, and more on a row with one large value."""


@prepare
def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight as int8 `[outputs / 32, inputs / 4, 32, 4]`, with zeros for missing outputs, and its scales."""
    weight = weight.float()
    scales = weight.abs().amax(1).clamp(min=torch.finfo(torch.float32).tiny) / 127
    rounded = F.pad((weight / scales[:, None]).round_().to(torch.int8), (0, 0, 0, -len(weight) % _PANEL))
    return rounded.unflatten(0, (-1, _PANEL)).unflatten(2, (-1, _DEPTHS)).transpose(1, 2).contiguous(), scales


@op("fxgraft::int8_linear")
def int8_linear(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Run a linear layer on what `quantise` gave. The input is not rounded, and sums are in float32."""
    wide = widened(x)
    product = F.linear(wide, packed.transpose(1, 2).flatten(2).flatten(0, 1)[: len(scales)].to(wide.dtype)) * scales
    return (product if bias is None else product + bias).to(x.dtype)


@int8_linear.kernel("cpu", when=lambda x, packed, scales, bias: native.load(x.dtype) is not None, name="packed")
def _native(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return native.ops_for(x).int8_linear.default(
        x.contiguous(), packed, scales, None if bias is None else bias.contiguous()
    )


def int8_rules(
    *, only: Iterable[str] | None = None, skip: Iterable[str] | None = None, tolerance: float = _TOLERANCE
) -> list[Rule]:
    """Return rules that run each linear layer on int8 weights.

    A weight takes a quarter of its float32 size once `fg.release_weights` has freed the original.

    Args:
        only, skip: Globs over module paths, such as `"*.mlp.*"` or `"lm_head"`, as for `Rule`.
        tolerance: The share of a layer's result that `fg.check` lets the rounding cost.

    >>> backend = fg.Backend([*fg.default_rules(), *fg.int8_rules(skip=["lm_head"])])
    """
    return [
        Rule(patterns.linear, _replacement, when=_fits, name="int8_linear", only=only, skip=skip, tolerance=tolerance)
    ]


def _replacement(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return int8_linear(x, *quantise(weight), bias)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_alike = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    return is_alike and x.is_floating_point() and weight.shape[1] % _DEPTHS == 0


def _trials(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> list[tuple[Tensor | None, ...]]:
    return [(torch.empty(1, x.shape[-1], dtype=x.dtype), packed[:1], scales[:_PANEL], None)]


_EXAMPLE = example_tensor(2, 8), example_tensor(1, 2, _PANEL, _DEPTHS, dtype=torch.int8), example_tensor(4)
_CALL = Pattern(
    lambda x, packed, scales, bias: int8_linear(x, packed, scales, bias),
    Spelling(lambda x, packed, scales: int8_linear(x, packed, scales, None), _EXAMPLE, lambda *args: (*args, None)),
    example=(*_EXAMPLE, example_tensor(4)),
    name="int8_linear",
)
DIRECT = Fastest(_CALL, {"packed": _native}, when=lambda x, *rest: x.is_cpu, trials=_trials)
"""Calls the C++ op with no Python in between."""
