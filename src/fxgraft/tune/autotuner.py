"""The autotuner: it times the kernels of a site against each other, and remembers which won."""

from __future__ import annotations

import json
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict

import torch
from torch import fx

from fxgraft._torch import fakes, toolchain
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.machine import gpus, machine, own_version
from fxgraft.cache.store import Cache
from fxgraft.observer import Choice, Observer
from fxgraft.tune import first_call
from fxgraft.tune.linear_sites import ColdWeights, LinearSite, prepare_kernels
from fxgraft.tune.trials import Trials

log = logging.getLogger(__name__)

_CLEAR_WIN = 0.9
"""A kernel takes the first one's place only if it needs at most this share of its time."""
_ROUNDS = range(3, 12)
_ENOUGH_SECONDS = 0.06

_measured: dict[str, Choice] = {}
"""Measurements hold for the machine, so a process takes each once."""
_timing = threading.RLock()


class Autotuner:
    """A pass that gives linear layers, and ops with several kernels, the one that is fastest on this machine.

    Linear layers are timed now, on made-up values. Other ops are timed at their first call, on its arguments.
    """

    def __init__(self, cache: Cache | None, observer: Observer | None = None) -> None:
        self.cache = cache
        self._observer = weakref.ref(observer) if observer else lambda: None
        self._reported: set[str] = set()

    def __call__(self, graph: fx.Graph) -> None:
        self.choose_for_linear_layers(graph)
        self.choose_at_first_call(graph)

    def start(self, inputs: Iterable[object]) -> None:
        """Start to build the kernels that these inputs could use, beside the earlier stages."""
        if not torch.are_deterministic_algorithms_enabled():
            prepare_kernels(inputs, self.cache)

    def time_linear_layers(self, graphs: Iterable[fx.Graph]) -> list[tuple[LinearSite, str | None]]:
        """Return each site with its plan. The graphs stay as they are, and a process times no site twice."""
        if torch.are_deterministic_algorithms_enabled():
            return []
        toolchain.wait()
        weights, sites = ColdWeights(), [site for graph in graphs for site in LinearSite.all_in(graph)]
        with fakes.real_tensors(), fakes.as_lowered():
            return [(site, site.plan(weights, self.cache, self.choose)) for site in sites]

    def choose_for_linear_layers(self, graph: fx.Graph) -> None:
        for site, plan in self.time_linear_layers([graph]):
            if plan is not None:
                site.use(plan)

    def choose_at_first_call(self, graph: fx.Graph) -> None:
        """Send each call that has a choice to its op's twin, which asks this autotuner for as long as it is alive."""
        if not torch.are_deterministic_algorithms_enabled():
            for node in filter(first_call.has_choice, graph.nodes):
                node.target = self.twin_of(node.target)

    def twin_of(self, op: object) -> OpOverload:
        """Return the twin of an `fg.op`, given as an overload or by name."""
        return first_call.Twin.of(op, self).op.overload

    def choose(self, site: str, candidates: str, trials: Callable[[], Trials]) -> Choice:
        """Return the choice that is known for this site and these `candidates`, or else measure one."""
        key = f"{site} {candidates} {torch.get_num_threads()} {machine()} {gpus()} {own_version()}"
        if stored := self.cache and self.cache.get("choice", key):
            choice = Choice(**json.loads(stored))
        else:
            with _timing:
                choice = _measured[key] = _measured.get(key) or _measure(site, trials())
            if self.cache is not None:
                self.cache.put("choice", key, json.dumps(asdict(choice)).encode())
        if site not in self._reported and (observer := self._observer()) is not None:
            self._reported.add(site)
            observer.tuned(choice)
        return choice


def _measure(site: str, trials: Mapping[str, Callable[[], float | None]]) -> Choice:
    """Time the candidates in turns, so that a change in the machine's load meets them all. Load only ever adds time."""
    times: dict[str, list[float]] = {name: [] for name, trial in trials.items() if trial() is not None}
    for done in range(_ROUNDS.stop):
        if done in _ROUNDS and done * sum(map(min, times.values())) > _ENOUGH_SECONDS:
            break
        for name in list(times):
            if (taken := trials[name]()) is None:
                del times[name]
            else:
                times[name].append(taken)
    if wrong := [name for name in trials if name not in times]:
        log.warning("Tuning leaves out %s for %s: the result differs from the reference's", ", ".join(wrong), site)
    if not times:
        return Choice(site, next(iter(trials)), {})
    seconds = {name: min(taken) for name, taken in times.items()}
    usual, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    return Choice(site, best if seconds[best] <= _CLEAR_WIN * seconds[usual] else usual, seconds)
