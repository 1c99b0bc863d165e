"""Rotary position embeddings. `cos` and `sin` have an entry for each element of `x`'s last dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.pattern import Spelling, example_tensor

X, TABLE = example_tensor(2, 3, 5, 8), example_tensor(2, 1, 5, 8)
HALF_TABLE, TURNS = example_tensor(2, 1, 5, 4), example_tensor(2, 1, 5, 4, dtype=torch.complex64)

Split = Callable[[Tensor], tuple[Tensor, ...]]
Join = Callable[[Tensor, Tensor], Tensor]


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[..., 0::2], x[..., 1::2]


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.chunk(2, -1)


def _unbound_pairs(x: Tensor) -> tuple[Tensor, ...]:
    return x.reshape(*x.shape[:-1], -1, 2).unbind(-1)


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], -1)


def _alternating(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], -1).flatten(-2)


def _whole(split: Split, join: Join) -> Callable[..., Tensor]:
    def whole(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = split(x)
        return x * cos + join(-second, first) * sin

    return whole


def _by_parts(split: Split, join: Join, reorders: bool = False) -> Spelling:
    """Spell it with tables of half the width. If it `reorders`, it splits one way and joins the other (DeepSeek)."""

    def by_parts(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = split(x)
        return join(first * cos - second * sin, second * cos + first * sin)

    def arguments(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return join(*split(x)) if reorders else x, join(cos, cos), join(sin, sin)

    return Spelling(by_parts, (X, HALF_TABLE, HALF_TABLE), arguments)


def _complex(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate by a product of complex numbers, as the original Llama code and Llama 4 do."""
    pairs = torch.view_as_complex(x.to(turns.dtype.to_real()).reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def _from_complex(x: Tensor, turns: Tensor) -> tuple[Tensor, ...]:
    cos, sin = torch.view_as_real(turns).unbind(-1)
    return x, _alternating(cos, cos), _alternating(sin, sin)


def _rounded(result: Tensor, x: Tensor, turns: Tensor) -> Tensor:
    return result.to(x.dtype)


rope = LibraryPattern(
    "rope",
    [
        _whole(_halves, _side_by_side),
        _by_parts(_halves, _side_by_side),
        _by_parts(_chunks, _side_by_side),  # The same views, but a dynamic width gets other expressions.
        _by_parts(_pairs, _side_by_side, reorders=True),
    ],
    (X, TABLE, TABLE),
)
rope.document("rotates element `i` with element `i + n/2`. Where only part of a head rotates, `x` is that slice.")

rope_interleaved = LibraryPattern(
    "rope_interleaved",
    [
        _whole(_pairs, _alternating),
        _by_parts(_pairs, _alternating),
        _whole(_unbound_pairs, _alternating),
        _by_parts(_unbound_pairs, _alternating),
        Spelling(_complex, (X, TURNS), _from_complex, _rounded, applies=lambda x, turns: turns.is_complex()),
    ],
    (X, TABLE, TABLE),
)
rope_interleaved.document("rotates element `2i` with element `2i + 1`. The tables are as wide as `x`.")
