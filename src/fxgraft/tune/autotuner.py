"""The autotuner: it times the kernels of a site against each other, and remembers which won."""

from __future__ import annotations

import json
import logging
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

import torch
from torch import fx

from fxgraft._torch import toolchain
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.machine import gpus, machine, own_version
from fxgraft.cache.store import Cache
from fxgraft.graph import op_name
from fxgraft.graph.meta import WEIGHT
from fxgraft.kernels import native
from fxgraft.kernels.fastest import Fastest
from fxgraft.kernels.linear.candidates import SMALLEST_WEIGHT
from fxgraft.kernels.offers import FOR_PIECES, with_sites
from fxgraft.observer import Choice, Observer
from fxgraft.rewrite.driver import Driver
from fxgraft.tune import first_call
from fxgraft.tune.allowance import Allowance, are_widened
from fxgraft.tune.sites import TunedRule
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
    """Gives each site of a `Fastest`, and each op with several kernels, the one that is fastest on this machine.

    Sites are timed as they are compiled, on made-up values. Ops are timed at their first call, on its arguments.
    """

    def __init__(self, cache: Cache | None, observer: Observer | None = None, offers: Sequence[Fastest] = ()) -> None:
        self.cache, self.offers = cache, offers
        self._observer = weakref.ref(observer) if observer else lambda: None
        self._reported: set[str] = set()
        self._dtypes: set[torch.dtype] = set()
        self._widened = False

    def start(self, inputs: Iterable[object]) -> None:
        """Note what the trials must know of a graph's inputs."""
        weights = start_kernels(inputs, self.cache)
        self._dtypes, self._widened = {weight.dtype for weight in weights}, are_widened(weights)

    def choose_for_sites(
        self, graph: fx.Graph, offers: Sequence[Fastest], allowance: Allowance | None = None, post_grad: bool = False
    ) -> None:
        """Put the fastest candidate at each site. Inputs that are marked as weights may be prepared."""
        if torch.are_deterministic_algorithms_enabled():
            return
        toolchain.wait()
        for dtype in self._dtypes:
            native.load(dtype, self.cache)
        marked = [node.meta.get(WEIGHT) for node in graph.find_nodes(op="placeholder")]
        for fastest in offers:
            rule = TunedRule(fastest, self.choose, allowance if any(marked) else None, self._widened)
            Driver(graph, {rule.name: rule}, Observer(), post_grad).apply(rule.name)
            if any(marked):
                Driver(graph, {rule.name: rule.without_preparing()}, Observer(), post_grad).apply(rule.name)
        native.load_for(map(op_name, graph.nodes), self.cache)

    def choose_post_grad(self, graph: fx.Graph) -> None:
        """Choose in Inductor's own graph, where no weight can be prepared."""
        self.choose_for_sites(graph, [*self.offers, *with_sites(FOR_PIECES, graph)], post_grad=True)

    def choose_at_first_call(self, graph: fx.Graph) -> None:
        """Send each call that has a choice to its op's twin, which asks this autotuner for as long as it is alive."""
        if not torch.are_deterministic_algorithms_enabled():
            for node in filter(first_call.has_choice, graph.nodes):
                node.target = self.twin_of(node.target)

    def twin_of(self, op: object) -> OpOverload:
        """Return the twin of an `fg.op`, given as an overload or by name."""
        return first_call.Twin.of(op, self).op.overload

    def choose(self, site: str, measured: str, trials: Callable[[], Trials], costly: Collection[str] = ()) -> Choice:
        """Return the choice that is known for what is `measured`, or else time the trials.

        A candidate that is `costly` in memory must clearly beat all that are not.
        """
        key = f"{measured} {torch.get_num_threads()} {machine()} {gpus()} {own_version()}"
        if stored := self.cache and self.cache.get("choice", key):
            choice = Choice(**json.loads(stored))
        else:
            with _timing:
                choice = _measured[key] = _measured.get(key) or _measure(site, trials(), costly)
            if self.cache is not None:
                self.cache.put("choice", key, json.dumps(asdict(choice)).encode())
        choice = replace(choice, site=site)
        if site not in self._reported and (observer := self._observer()) is not None:
            self._reported.add(site)
            observer.tuned(choice)
        return choice


def start_kernels(inputs: Iterable[object], cache: Cache | None) -> list[torch.Tensor]:
    """Start to build the kernels that these inputs could use, and return the weights that they are for."""
    weights = [value for value in inputs if type(value) is torch.nn.Parameter]
    large: list[torch.Tensor] = [weight for weight in weights if weight.is_cpu and weight.numel() >= SMALLEST_WEIGHT]
    for dtype in () if torch.are_deterministic_algorithms_enabled() else {weight.dtype for weight in large}:
        native.start(dtype, cache)
    return large


def _measure(site: str, trials: Mapping[str, Callable[[], float | None]], costly: Collection[str]) -> Choice:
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
    chosen = next(iter(seconds))
    for names in ([name for name in seconds if name not in costly], seconds):
        best = min(names, key=seconds.__getitem__, default=chosen)
        chosen = best if seconds[best] <= _CLEAR_WIN * seconds[chosen] else chosen
    return Choice(site, chosen, {name: taken for name, taken in seconds.items() if taken < math.inf})
