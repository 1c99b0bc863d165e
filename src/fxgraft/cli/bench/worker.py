"""What runs in a process that is being timed."""

from __future__ import annotations

import functools
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import fxgraft as fg
from fxgraft.cli import files
from fxgraft.cli.bench.job import OURS, Gain, Job, Peer
from fxgraft.cli.errors import UsageError, require_cpp_compiler
from fxgraft.cli.models import LoadedModel, load_model
from fxgraft.cli.options import CompilerName
from fxgraft.errors import headline
from fxgraft.observer import Choice, MatchedSite, Observer

_TURN_SECONDS = 0.25
_TUNING = "kernel choice"

_call: Callable[[], Any]
"""What `start` left for `turn`."""


def prepare(job: Job, names: Sequence[str]) -> tuple[str, int | None]:
    """Refuse bad input, pay Inductor's one-time probe of the toolchain, and return the subject and tokens a call."""
    _backend(job)
    loaded = load_model(job.model, job.options)
    if job.new_tokens and not (hasattr(loaded.model, "generate") and "input_ids" in loaded.kwargs):
        raise UsageError(f"--generate needs a transformers model that generates from tokens, and {loaded.name} is none")
    try:
        _seconds(_caller(job, loaded, loaded.model))
    except Exception as error:
        raise UsageError(f"{loaded.name} cannot be timed, as it fails without compiling: {headline(error)}") from None
    if job.compiler is CompilerName.inductor or {Peer.stock, Peer.freezing} & set(names):
        require_cpp_compiler(job.options.device)
        torch.compile(lambda x: x + 1)(torch.ones(64, device=job.options.device or "cpu"))
    tensors = [value for value in (*loaded.args, *loaded.kwargs.values()) if isinstance(value, torch.Tensor)]
    shapes = ", ".join(" x ".join(map(str, tensor.shape)) for tensor in tensors)
    subject = f"{loaded.name}, inputs {shapes or 'none'}, torch {torch.__version__}, {torch.get_num_threads()} threads"
    return subject, job.new_tokens and job.new_tokens * len(loaded.kwargs["input_ids"])


def start(job: Job, name: str) -> float:
    """Return the seconds from the loaded model to its first result."""
    global _call
    loaded = load_model(job.model, job.options)
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak that loading the model had.
    begin = time.perf_counter()
    _call = _caller(job, loaded, _compiled(job, loaded.model, name))
    _seconds(_call)
    return time.perf_counter() - begin


def turn() -> float:
    return _turn(_call)


def peak_memory() -> int:
    if torch.cuda.is_initialized():
        return max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gains(job: Job, rounds: int) -> list[Gain]:
    loaded, backend = load_model(job.model, job.options), _backend(job)

    def caller(**changes: Any) -> Callable[[], Any]:
        call = _caller(job, loaded, fg.compile(loaded.model, backend.replace(**changes)))
        _seconds(call)
        return call

    tally = _Tally()
    whole, found = caller(observer=tally), []
    for name in [*backend.passes, _TUNING]:
        gain = Gain(name, tally.sites[name])
        found.append(gain)
        if gain.sites or (name != _TUNING and not isinstance(backend.passes[name], fg.Rule)):
            others = {other: kept for other, kept in backend.passes.items() if other != name}
            without = caller(passes=others, tune=name != _TUNING, observer=_Tally())
            for _ in range(rounds):
                gain.whole.append(_turn(whole))
                gain.without.append(_turn(without))
    return found


class _Tally(Observer):
    def __init__(self) -> None:
        self.sites: Counter[str] = Counter()

    def fired(self, name: str, site: MatchedSite) -> None:
        self.sites[name] += 1

    def tuned(self, choice: Choice) -> None:
        self.sites[_TUNING] += 1


def _backend(job: Job) -> fg.Backend:
    return fg.Backend(None if job.rules is None else files.load_rules(job.rules), compiler=job.compiler.value)


def _compiled(job: Job, model: Any, name: str) -> Any:
    if name == Peer.eager:
        return model
    if name == OURS:
        return fg.compile(model, _backend(job))
    settings: dict[str, Any] = {"backend": _backend(job)} if name == Peer.backend else {}
    if name == Peer.freezing:
        from fxgraft.compilers.inductor import config

        config.configured({"freezing": True}).__enter__()  # Dynamo reads it too, so `options` would come too late.
    if not job.new_tokens:
        return torch.compile(model, **settings)
    model.forward = torch.compile(model.forward, **settings)  # A compiled module's `generate` would run eagerly.
    return model


def _caller(job: Job, loaded: LoadedModel, model: Any) -> Callable[[], Any]:
    if not job.new_tokens:
        return functools.partial(model, *loaded.args, **loaded.kwargs)
    ids = loaded.kwargs["input_ids"]
    return functools.partial(
        model.generate,
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=job.new_tokens,
        max_new_tokens=job.new_tokens,
        do_sample=False,
        cache_implementation="static",
        disable_compile=True,  # On a GPU, transformers would compile for itself.
    )


def _turn(call: Callable[[], Any]) -> float:
    """Return the median time of a turn's calls, but for the first, which finds the caches as a rival left them."""
    times = [_seconds(call)]
    while sum(times) < _TURN_SECONDS:
        times.append(_seconds(call))
    return statistics.median(times[1:] or times)


def _seconds(call: Callable[[], Any]) -> float:
    begin = time.perf_counter()
    with torch.no_grad():
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - begin
