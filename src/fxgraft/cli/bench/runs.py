"""The order of measurements. Each start gets a process of its own, and this one never imports torch."""

from __future__ import annotations

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from fxgraft.cli.bench.job import OURS, Figures, Job, Measurements, Peer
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
    figures = {name: Figures() for name in [*(peer.value for peer in peers), OURS]}
    with tempfile.TemporaryDirectory(prefix="fxgraft-bench-") as scratch:
        primed = Path(scratch, "primed")
        primed.mkdir()
        step("Loading the model, and compiling one trivial function")
        with _Worker("the model", primed) as worker:
            subject, tokens = worker("prepare", job, list(figures))
        result = Measurements(subject, tokens, figures)

        with ExitStack() as running:
            ready = {}
            for number in range(1, starts + 1):
                for name, own in figures.items():
                    folder = Path(shutil.copytree(primed, Path(scratch, f"{name}-{number}")))
                    step(f"Cold start {number} of {starts}: {name}")
                    with _Worker(name, folder) as worker:
                        own.cold.append(worker("start", job, name))
                        own.memory.append(worker("peak_memory"))
                    step(f"Warm start {number} of {starts}: {name}")
                    ready[name] = running.enter_context(_Worker(name, folder))
                    own.warm.append(ready[name]("start", job, name))
                    if number < starts:
                        ready[name].shutdown()
            step("Calls, in turns")
            for _ in range(rounds):
                for name, own in figures.items():
                    own.call.append(ready[name]("turn"))

        if each_rule:
            step("Calls with each rule left out")
            with _Worker("the rules", Path(scratch, f"{OURS}-{starts}")) as worker:
                result.gains = worker("gains", job, rounds)
    return result


def _use_caches_in(folder: Path) -> None:
    names = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "FXGRAFT_CACHE_DIR": "fxgraft"}
    os.environ.update({variable: str(folder / name) for variable, name in names.items()})


def _run(function: str, *args: Any) -> Any:
    require_recent_torch()
    return getattr(import_module("fxgraft.cli.bench.worker"), function)(*args)
