"""The state of the global RNGs, and judging a value whose random numbers were drawn in another order than eager's."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from fxgraft.testing.values.tensors import dense

FIRST_SEED = 90210467
"""Not one that people choose: a dropout mask drawn with the seed that made its input would depend on that input."""
SEEDS = range(1, 13)


class RandomState:
    """This holds the RNG states of torch, Python and NumPy as they are now."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._python, self._numpy = random.getstate(), numpy.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._cuda)
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)

    def is_current(self) -> bool:
        """Return whether torch and NumPy have drawn nothing since. Dynamo has torch draw in NumPy's place."""
        now = RandomState()
        same = all(map(numpy.array_equal, self._numpy, now._numpy))
        return same and all(map(torch.equal, [self._cpu, *self._cuda], [now._cpu, *now._cuda]))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give a block its own stream of random numbers."""
    before = RandomState()
    torch.default_generator.manual_seed(FIRST_SEED + seed)
    numpy.random.seed(FIRST_SEED + seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(FIRST_SEED + seed)
    try:
        yield
    finally:
        before.restore()


def within_chance(actual: Any, draws: Sequence[Any]) -> bool:
    """Return whether `actual` differs from the `draws`, made with other seeds, as they differ among themselves."""
    if not all(isinstance(value, (Tensor, float, int)) for value in (actual, *draws)):
        return False
    got, *others = (dense(value) for value in (actual, *draws))
    if got.dtype != others[0].dtype:
        return False
    if any(other.shape != others[0].shape for other in others):
        return True  # The size is itself random.
    if got.shape != others[0].shape:
        return False
    sample = torch.stack(others).double().reshape(len(others), -1)
    finite = sample.isfinite().all(0)
    value, sample = got.double().flatten()[finite], sample[:, finite]
    if (sample == sample[0]).all():
        return False
    own = torch.stack([_place(draw, (sample.sum(0) - draw) / (len(sample) - 1)) for draw in sample])
    gap = (_place(value, sample[1:].mean(0)) - own.mean(0)).abs()
    return bool((gap <= 7 * own.std(0) + 0.02 * own.abs().mean(0)).all())


def _place(value: Tensor, centre: Tensor) -> Tensor:
    """Return how far a value is from the centre of the others, how far along it, and its mean."""
    return torch.stack([(value - centre).norm(), value @ centre, value.mean()])
