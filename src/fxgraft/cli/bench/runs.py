"""The order of measurements. Each start gets a process of its own, and this one never imports torch."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from fxgraft.cli.bench.job import OURS, Figures, Job, Measurements, Peer, Subject
from fxgraft.cli.errors import UsageError, require_recent_torch


class _Worker(ProcessPoolExecutor):
    """A worker is a new process with its compile caches in `folder`. Calling it runs a function of `worker.py`."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _use_caches_in, (folder,))
        self._name = name

    def __call__(self, function: str, *args: Any) -> Any:
        try:
            return self.submit(_run, function, *args).result()
        except BrokenProcessPool:
            raise UsageError(f"The process that timed {self._name} was ended, perhaps for lack of memory") from None


def measure(
    job: Job, peers: Sequence[Peer], starts: int, rounds: int, each_rule: bool, step: Callable[[str], None]
) -> Measurements:
    """Time `job` under fxgraft and each peer. `step` is told what is being done."""
    figures = {name: Figures() for name in [*(peer.value for peer in peers), OURS]}
    with tempfile.TemporaryDirectory(prefix="fxgraft-bench-") as scratch:
        primed, expected = Path(scratch, "primed"), Path(scratch, "expected.pt")
        primed.mkdir()
        step("Loading the model, and compiling one trivial function")
        with _Worker("the model", primed) as worker:
            subject: Subject = worker("prepare", job, list(figures), expected)
        result = Measurements(subject.title, subject.tokens, figures, tolerance=subject.tolerance)

        with ExitStack() as running:
            ready: dict[str, _Worker] = {}
            for number, name in itertools.product(range(1, starts + 1), list(figures)):
                if name in result.failures:
                    continue
                own, folder = figures[name], Path(shutil.copytree(primed, Path(scratch, f"{name}-{number}")))
                with _noting_failure(result, name), ExitStack() as warm:
                    step(f"Cold start {number} of {starts}: {name}")
                    with _Worker(name, folder) as worker:
                        own.cold.append(worker("start", job, name, folder))
                        own.memory.append(worker("peak_memory"))
                    step(f"Warm start {number} of {starts}: {name}")
                    worker = warm.enter_context(_Worker(name, folder))
                    own.warm.append(worker("start", job, name, folder))
                    if number < starts:
                        continue
                    if name == OURS:
                        result.not_warm = worker("why_not_warm")
                    _check(result, name, worker("error_of_call", job, expected))
                    if subject.is_on_gpu:  # It may not hold two models, and its speed does not drift as a CPU's does.
                        own.call += [worker("turn") for _ in range(rounds)]
                    else:
                        ready[name] = worker
                        running.push(warm.pop_all())
            step("Calls, in turns")
            for _, (name, worker) in itertools.product(range(rounds), ready.items()):
                figures[name].call.append(worker("turn"))

        if each_rule:
            step("Calls with each rule left out")
            with _Worker("the rules", Path(scratch, f"{OURS}-{starts}")) as worker:
                result.gains = worker("gains", job, rounds)
    rivals = [name for name in figures if name not in (OURS, Peer.backend)]
    result.best_peer = min(rivals, key=lambda name: median(figures[name].call), default=None)
    return result


@contextmanager
def _noting_failure(result: Measurements, name: str) -> Iterator[None]:
    """Drop a peer that fails, and go on with the others."""
    try:
        yield
    except UsageError as error:
        if name in (OURS, Peer.backend):
            raise
        result.failures[name] = str(error)
        del result.figures[name]


def _check(result: Measurements, name: str, error: float) -> None:
    """Note an error, and refuse a peer's that is too large. Ours is timed even so, as a rule may be lossy."""
    if result.tolerance is not None:
        result.errors[name] = error
        if error > result.tolerance and name not in (OURS, Peer.backend):
            raise UsageError(f"its result differs from eager's by {error:.2g}, and {result.tolerance} is allowed")


def _use_caches_in(folder: Path) -> None:
    names = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "FXGRAFT_CACHE_DIR": "fxgraft"}
    os.environ.update({variable: str(folder / name) for variable, name in names.items()})


def _run(function: str, *args: Any) -> Any:
    require_recent_torch()
    return getattr(import_module("fxgraft.cli.bench.worker"), function)(*args)
