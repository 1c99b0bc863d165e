"""Judging a random value whose numbers were drawn in another order than eager's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.testing.values.tolerance import dense

SEEDS = range(1, 13)


def within_chance(actual: Any, draws: Sequence[Any]) -> bool:
    """Whether `actual` differs from the `draws`, each made with another seed, as they differ among themselves."""
    if not all(isinstance(each, (Tensor, float, int)) for each in (actual, *draws)):
        return False
    got, *others = (dense(each) for each in (actual, *draws))
    if got.dtype != others[0].dtype:
        return False
    if any(each.shape != others[0].shape for each in others):
        return True  # The size is itself random.
    if got.shape != others[0].shape:
        return False
    sample = torch.stack(others).double().reshape(len(others), -1)
    finite = sample.isfinite().all(0)
    value, sample = got.double().flatten()[finite], sample[:, finite]
    if (sample == sample[0]).all():
        return False
    own = torch.stack([_place(each, (sample.sum(0) - each) / (len(sample) - 1)) for each in sample])
    gap = (_place(value, sample[1:].mean(0)) - own.mean(0)).abs()
    return bool((gap <= 7 * own.std(0) + 0.02 * own.abs().mean(0)).all())


def _place(value: Tensor, centre: Tensor) -> Tensor:
    """How far a value is from the centre of the others, how far along it, and its mean."""
    return torch.stack([(value - centre).norm(), value @ centre, value.mean()])
