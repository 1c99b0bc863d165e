"""Timing kernels against each other, and remembering which won."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fxgraft.cache.machine import gpus, machine, own_version
from fxgraft.cache.store import Cache

log = logging.getLogger(__name__)

Trials = Mapping[str, Callable[[], float | None]]
"""For each candidate, a function that calls it and gives the seconds taken, or None if the result was wrong.

The first runs without tuning.
"""

_CLEAR_WIN = 0.9
"""A kernel takes the first one's place only if it needs at most this share of its time."""
_ROUNDS = range(3, 12)
_ENOUGH_SECONDS = 0.06


@dataclass(frozen=True)
class Choice:
    """The kernel picked for one distinct site, with the seconds that a call of each right candidate took."""

    site: str
    kernel: str
    seconds: Mapping[str, float]


_measured: dict[str, Choice] = {}
"""Measurements hold for the machine, so a process takes each once."""
_timing = threading.RLock()


def choose(site: str, candidates: str, trials: Callable[[], Trials], cache: Cache | None) -> Choice:
    """The choice that is known for this site and these `candidates`, or else a new one."""
    key = f"{site} {candidates} {torch.get_num_threads()} {machine()} {gpus()} {own_version()}"
    stored = cache and cache.get("choice", key)
    if stored:
        return Choice(**json.loads(stored))
    with _timing:
        if key not in _measured:
            _measured[key] = _measure(site, trials())
    if cache is not None:
        cache.put("choice", key, json.dumps(asdict(_measured[key])).encode())
    return _measured[key]


def timed(call: Callable[[], Any], gpus: Collection[torch.device] = ()) -> float:
    def now() -> float:
        for each in gpus:
            torch.cuda.synchronize(each)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


def _measure(site: str, trials: Trials) -> Choice:
    """Candidates take turns, so that a change in the machine's load meets them all. Load only ever adds time."""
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
    seconds = {name: min(each) for name, each in times.items()}
    usual, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    return Choice(site, best if seconds[best] <= _CLEAR_WIN * seconds[usual] else usual, seconds)
