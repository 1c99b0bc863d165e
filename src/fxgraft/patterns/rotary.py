"""Rotary position embeddings. `cos` and `sin` have an entry for each element of `x`'s last dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fxgraft.rewrite.pattern import Pattern, Spelling, example_tensor

X, TABLE = example_tensor(2, 3, 5, 8), example_tensor(2, 1, 5, 8)
HALF_TABLE = example_tensor(2, 1, 5, 4)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[..., 0::2], x[..., 1::2]


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], -1)


def _alternating(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], -1).flatten(-2)


def _rotation(name: str, split: Callable[..., tuple[Tensor, Tensor]], join: Callable[..., Tensor]) -> Pattern:
    def whole(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = split(x)
        return x * cos + join(-second, first) * sin

    def by_parts(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = split(x)
        return join(first * cos - second * sin, second * cos + first * sin)

    def with_whole_tables(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return x, join(cos, cos), join(sin, sin)

    parts = Spelling(by_parts, (X, HALF_TABLE, HALF_TABLE), with_whole_tables)
    return Pattern(whole, parts, example=(X, TABLE, TABLE), name=name, any_rounding=True)


rope = _rotation("rope", _halves, _side_by_side)
"""Rotates element `i` with element `i + n/2`. Where only part of a head rotates, `x` is that slice."""

rope_interleaved = _rotation("rope_interleaved", _pairs, _alternating)
"""Rotates element `2i` with element `2i + 1`."""
