"""The state of the global random number generators."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch

FIRST_SEED = 90210467
"""Not one that people choose: a dropout mask drawn with the seed that made its input would depend on that input."""


class RandomState:
    """The generators of torch, Python and NumPy as they are now."""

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
        """Whether torch and NumPy have drawn nothing since. Dynamo has torch draw in NumPy's place."""
        now = RandomState()
        same = all(map(numpy.array_equal, self._numpy, now._numpy))
        return same and all(map(torch.equal, [self._cpu, *self._cuda], [now._cpu, *now._cuda]))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A block with its own stream of random numbers."""
    before = RandomState()
    torch.default_generator.manual_seed(FIRST_SEED + seed)
    numpy.random.seed(FIRST_SEED + seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(FIRST_SEED + seed)
    try:
        yield
    finally:
        before.restore()
