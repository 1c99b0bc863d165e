"""What runs in a process that is being timed."""

from __future__ import annotations

import functools
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import fxgraft as fg
from fxgraft.cli import files
from fxgraft.cli.bench import results, runtimes
from fxgraft.cli.bench.job import OURS, Gain, Job, Peer, Subject
from fxgraft.cli.errors import UsageError, require_cpp_compiler
from fxgraft.cli.models import LoadedModel, load_model
from fxgraft.cli.options import CompilerName
from fxgraft.errors import headline
from fxgraft.observer import Choice, MatchedSite, Observer

_TURN_SECONDS = 0.25
_TUNING = "kernel choice"
_USE_INDUCTOR = (Peer.stock, Peer.freezing, Peer.reduce_overhead, Peer.zentorch)

_call: Callable[..., Any]
"""What `start` left for `turn`."""
_compiled: Any
"""What `fg.compile` returned in this process."""


def prepare(job: Job, names: Sequence[str], expected: Path) -> Subject:
    """Refuse bad input, pay Inductor's one-time probe of the toolchain, and save eager's result as `expected`."""
    _backend(job)
    loaded = load_model(job.model, job.options)
    if job.new_tokens and not (hasattr(loaded.model, "generate") and "input_ids" in loaded.kwargs):
        raise UsageError(f"--generate needs a transformers model that generates from tokens, and {loaded.name} is none")
    try:
        eager = _peer_call(job, loaded, Peer.eager, expected.parent)
        torch.save(_result(job, eager), expected)
    except Exception as error:
        raise UsageError(f"{loaded.name} cannot be timed, as it fails without compiling: {headline(error)}") from None
    if job.compiler is CompilerName.inductor or any(name in _USE_INDUCTOR for name in names):
        require_cpp_compiler(job.options.device)
        torch.compile(lambda x: x + 1)(torch.ones(64, device=job.options.device or "cpu"))
    tensors = [value for value in (*loaded.args, *loaded.kwargs.values()) if isinstance(value, torch.Tensor)]
    shapes = ", ".join(" x ".join(map(str, tensor.shape)) for tensor in tensors)
    title = f"{loaded.name}, inputs {shapes or 'none'}, torch {torch.__version__}, {torch.get_num_threads()} threads"
    tokens = job.new_tokens and job.new_tokens * len(loaded.kwargs["input_ids"])
    tolerance = results.tolerance_for(loaded)
    repeats = _error_of(job, eager, expected) <= tolerance
    return Subject(title, tokens, torch.cuda.is_initialized(), tolerance if repeats else None)


def start(job: Job, name: str, folder: Path) -> float:
    """Return the seconds from the loaded model to its first result. A peer may keep what it builds in `folder`."""
    global _call
    loaded = load_model(job.model, job.options)
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak that loading the model had.
    begin = time.perf_counter()
    try:
        _call = _peer_call(job, loaded, name, folder)
        _seconds(_call)
    except Exception as error:
        if name in (OURS, Peer.backend):
            raise
        raise UsageError(f"it raised {headline(error)}") from None
    return time.perf_counter() - begin


def error_of_call(job: Job, expected: Path) -> float:
    """Return how far a call's result is from eager's. On a GPU that is a call which replays any CUDA graph."""
    if torch.cuda.is_initialized():
        _seconds(_call)
    return _error_of(job, _call, expected)


def why_not_warm() -> list[str]:
    """Return why fxgraft had to capture a graph in this process, or could not."""
    starts = [start for start in fg.starts(_compiled) if not start.warm]
    return list(dict.fromkeys(start.eager or start.not_stored or "; ".join(start.misses) for start in starts))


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
    passes = None if job.rules is None else files.load_rules(job.rules)
    return fg.Backend(passes, compiler=job.compiler.value, cuda_graphs=job.cuda_graphs)


def _peer_call(job: Job, loaded: LoadedModel, name: str, folder: Path) -> Callable[..., Any]:
    """Return the call that is timed for a peer, or for fxgraft."""
    global _compiled
    model: Any = loaded.model
    if name == OURS:
        _compiled = fg.compile(model, _backend(job))
        return _caller(job, loaded, _compiled)
    if name == Peer.onnxruntime:
        return runtimes.onnxruntime_call(loaded, folder)
    if name == Peer.openvino:
        return runtimes.openvino_call(loaded, folder)
    if name == Peer.reduce_overhead and job.new_tokens:
        compile_config = import_module("transformers").CompileConfig()
        compile_config._compile_all_devices = True
        return _caller(job, loaded, model, compile_config=compile_config)
    if name != Peer.eager and job.new_tokens:  # A compiled module's `generate` would run eagerly.
        model.forward = _stock_compile(job, model.forward, name)
    elif name != Peer.eager:
        model = _stock_compile(job, model, name)
    return _caller(job, loaded, model, disable_compile=True)  # On a GPU, transformers would compile for itself.


def _stock_compile(job: Job, function: Any, name: str) -> Any:
    if name in (Peer.freezing, Peer.zentorch):
        from fxgraft.compilers.inductor import config

        config.configured({"freezing": True}).__enter__()  # Dynamo reads it too, so `options` would come too late.
    if name == Peer.zentorch:
        import_module("zentorch")
        return torch.compile(function, backend="zentorch")
    if name == Peer.backend:
        return torch.compile(function, backend=_backend(job))
    return torch.compile(function, mode="reduce-overhead" if name == Peer.reduce_overhead else None)


def _caller(job: Job, loaded: LoadedModel, model: Any, **for_generate: Any) -> Callable[..., Any]:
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
        **for_generate,
    )


def _result(job: Job, call: Callable[..., Any]) -> list[torch.Tensor]:
    with torch.no_grad():
        result = call(return_dict_in_generate=True, output_logits=True).logits if job.new_tokens else call()
        return [tensor.detach().to("cpu", copy=True) for tensor in results.tensors_of(result)]


def _error_of(job: Job, call: Callable[..., Any], expected: Path) -> float:
    return (results.generation_error if job.new_tokens else results.error)(_result(job, call), torch.load(expected))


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
