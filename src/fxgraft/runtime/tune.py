"""Choosing kernels by measurement."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.observer import Observer
from fxgraft.runtime.linear import STOCK, ColdWeights, LinearSite

_CLEAR_WIN = 0.9
"""A kernel takes the stock one's place only if it needs at most this share of its time."""
_ROUNDS = 9


@dataclass(frozen=True)
class Choice:
    """The kernel picked for one distinct site, with the seconds that a call of each candidate took."""

    site: str
    kernel: str
    seconds: Mapping[str, float]


_choices: dict[Hashable, Choice] = {}
"""Measurements hold for the machine, so a process takes each once."""


class Tuner:
    """A pass that gives each linear layer the kernel that is fastest for its sizes on this machine."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._reported: set[str] = set()

    def __call__(self, graph: fx.Graph) -> None:
        if torch.are_deterministic_algorithms_enabled():
            return
        weights = ColdWeights()
        for site in LinearSite.all_in(graph):
            kernels = site.kernels()
            if len(kernels) < 2:
                continue
            key = str(site), tuple(kernels), torch.get_num_threads()
            if key not in _choices:
                with fakes.real_tensors(), torch.no_grad():
                    _choices[key] = _choose(str(site), site.trials(kernels, weights))
            choice = _choices[key]
            if choice.site not in self._reported:
                self._reported.add(choice.site)
                self._observer.tuned(choice)
            if choice.kernel != STOCK:
                site.use(kernels[choice.kernel])


def _choose(site: str, trials: Mapping[str, Callable[[], Any]]) -> Choice:
    """Candidates take turns, so that a change in the machine's load meets them all."""
    times: dict[str, list[float]] = {name: [] for name in trials}
    for _, (name, trial) in itertools.product(range(1 + _ROUNDS), trials.items()):
        start = time.perf_counter()
        trial()
        times[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each[1:]) for name, each in times.items()}
    best = min(seconds, key=seconds.__getitem__)
    return Choice(site, best if seconds[best] <= _CLEAR_WIN * seconds[STOCK] else STOCK, seconds)
