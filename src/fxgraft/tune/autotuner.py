"""Choosing kernels by measurement."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.cache.store import Cache
from fxgraft.observer import Observer
from fxgraft.tune import first_call
from fxgraft.tune.choices import Choice
from fxgraft.tune.linear_sites import ColdWeights, LinearSite, prepare_kernels

__all__ = ["Choice", "Tuner"]


class Tuner:
    """A pass that gives linear layers, and ops with several kernels, the one that is fastest on this machine."""

    def __init__(self, observer: Observer, cache: Cache | None) -> None:
        self._observer, self._cache = observer, cache
        self._reported: set[str] = set()
        self.watcher = first_call.Watcher(cache, self._report)

    def __call__(self, graph: fx.Graph) -> None:
        self.choose_for_linear_layers(graph)
        self.choose_among_kernels(graph)

    def prepare(self, inputs: Iterable[object]) -> None:
        """Lets the build of our own kernels run beside the earlier stages."""
        if not torch.are_deterministic_algorithms_enabled():
            prepare_kernels(inputs, self._cache)

    def time_linear_layers(self, graphs: Iterable[fx.Graph]) -> list[tuple[LinearSite, str | None]]:
        """Each site with its plan. The graphs stay as they are, and a process times no site twice."""
        if torch.are_deterministic_algorithms_enabled():
            return []
        weights, sites = ColdWeights(), [site for graph in graphs for site in LinearSite.all_in(graph)]
        with fakes.real_tensors(), fakes.as_lowered():
            return [(site, site.plan(weights, self._cache, self._report)) for site in sites]

    def choose_for_linear_layers(self, graph: fx.Graph) -> None:
        for site, plan in self.time_linear_layers([graph]):
            if plan is not None:
                site.use(plan)

    def choose_among_kernels(self, graph: fx.Graph) -> None:
        """These choices are made on the first call, and reported for as long as `watcher` is alive."""
        if not torch.are_deterministic_algorithms_enabled():
            for node in graph.nodes:
                first_call.enter(node, self.watcher)

    def _report(self, choice: Choice) -> None:
        if choice.site not in self._reported:
            self._reported.add(choice.site)
            self._observer.tuned(choice)
