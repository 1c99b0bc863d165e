"""What runs a call of a model that `fg.compile` was given: a stored capture, or else Dynamo."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxgraft._torch import aot, capture, state, toolchain
from fxgraft._torch.bare import BareCall, bare_call
from fxgraft._torch.guards import UnknownGuard
from fxgraft._torch.marks import marked_dynamic
from fxgraft._torch.reuse import Tally
from fxgraft.graph import op_name
from fxgraft.lower.aliasing import Apart
from fxgraft.observer import Observer, Role
from fxgraft.runtime import outcomes, warm
from fxgraft.runtime.cache import Cache
from fxgraft.runtime.collector import young_collections_only
from fxgraft.runtime.dims import NamedDims
from fxgraft.runtime.fingerprint import Unkeyable

if TYPE_CHECKING:
    from fxgraft.backend import Backend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """How one version of the model came to run: from the cache, or by a capture."""

    warm: bool
    misses: Sequence[str] = ()
    """Why no stored capture was used."""
    not_stored: str | None = None
    """Why this capture is not in the cache."""
    layers: Mapping[str, Tally] = field(default_factory=dict)
    """For each class of module that was called more than once."""

    @property
    def outcome(self) -> str:
        if self.warm:
            return "warm start"
        text = "captured" + (f", because {'; '.join(dict.fromkeys(self.misses))}" if self.misses else "")
        return f"{text}. Not stored, because {self.not_stored}" if self.not_stored else text

    def __str__(self) -> str:
        lines = [
            f"  {name}: {each.traced} traced, {each.reused} reused"
            + (f" ({each.reason})" if each.traced > 1 and each.reason else "")
            for name, each in self.layers.items()
        ]
        return "\n".join([self.outcome, *lines])


class _TryStoredFirst(BaseException):
    """Leaves Dynamo as a capture is about to begin. It would take an `Exception` for a fault of its own."""


class Starter:
    def __init__(
        self, model: Any, backend: Backend, dynamic: bool | None, dims: NamedDims | None, starts: list[Start]
    ) -> None:
        self._model, self._backend, self._dims, self._starts = model, backend, dims, starts
        function = capture.frame_function(model, self._begin)
        self._compiled = capture.under_dynamo(function, _Noting(backend, self), dynamic, self._end)
        self._cache = None if state.caches_are_disabled() else Cache.of(backend.cache)
        self._warm = warm.WarmStarts(self._cache, model, function, backend, dynamic) if self._cache else None
        self._loaded: list[warm.Loaded] = []
        self._attempt: _Attempt | None = None
        self._has_captured = False
        self._untried: set[int] = set()
        """The threads whose call has gone to Dynamo without a look at the stored captures."""
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._model(*args, **kwargs)
        if self._dims is None:
            return self._run(args, kwargs)
        with marked_dynamic(self._dims.find(args, kwargs)):
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {"model": self._model, "args": args, "kwargs": kwargs}
        for each in self._loaded:
            if each.serves(given):
                return self._call_stored(each, args, kwargs)
        if self._starts:
            return self._find_or_capture(given, args, kwargs)
        with young_collections_only():
            return self._find_or_capture(given, args, kwargs)

    def _find_or_capture(self, given: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._warm is None or not self._warm.may_load or _obstacle(self._backend):
            return self._compiled(self._model, args, kwargs)
        if self._has_captured:  # Trying stored captures is too slow for each call that Dynamo has code for.
            self._untried.add(threading.get_ident())
            try:
                return self._compiled(self._model, args, kwargs)
            except _TryStoredFirst:
                pass
            finally:
                self._untried.discard(threading.get_ident())
        with self._lock:
            loaded = next((each for each in self._loaded if each.serves(given)), None)
            if loaded is None and (loaded := self._warm.load(given)) is not None:
                self._loaded.append(loaded)
                self._report(Start(warm=True))
        return self._compiled(self._model, args, kwargs) if loaded is None else self._call_stored(loaded, args, kwargs)

    def _call_stored(self, loaded: warm.Loaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.suppress(warm.Overlapping):
            return loaded.call(self._model, args, kwargs)
        return self._compiled(self._model, args, kwargs)

    def _begin(self, captured: capture.Capture) -> None:
        if threading.get_ident() in self._untried:
            raise _TryStoredFirst
        self._has_captured = True
        attempt = self._attempt = _Attempt(captured, _obstacle(self._backend) if self._warm else "the cache is off")
        if self._warm is not None and attempt.obstacle is None:
            try:
                attempt.modes, attempt.conditions = state.modes(), self._warm.conditions()
            except Unkeyable as error:
                attempt.obstacle = str(error)
        if self._backend.compiler == "inductor":
            toolchain.prepare()

    def compile_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        attempt = self._attempt
        if attempt is None or not attempt.capture.is_being_compiled():
            return self._backend(module, inputs)
        attempt.graphs += 1
        if attempt.graphs == 1:
            attempt.capture.note_traced()
        else:
            attempt.obstacle = "DistributedDataParallel has cut the graph at its buckets"
        if attempt.obstacle is not None:
            return self._backend(module, inputs)
        attempt.note_captured(module, inputs)
        return self._backend.replace(observer=attempt, waits_for_builds=False)(module, inputs)

    def _end(self, frame_guards: Any) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        obstacle = attempt.obstacle
        if not attempt.capture.is_whole(frame_guards):
            obstacle = "the model has a graph break"
        elif self._warm is not None and obstacle is None:
            try:
                self._warm.save(attempt.capture, attempt.graph(), attempt.modes, attempt.conditions)
            except (Unkeyable, UnknownGuard, capture.NotPortable) as error:
                obstacle = str(error)
            except Exception as error:
                log.debug("The capture could not be stored", exc_info=True)
                obstacle = f"{type(error).__name__}: {error}"
        tallies = attempt.capture.reuse.tallies.items()
        layers = {kind.__name__: each for kind, each in tallies if each.traced + each.reused > 1}
        self._report(Start(False, self._warm.take_misses() if self._warm else (), obstacle, layers))

    def _report(self, start: Start) -> None:
        log.info("%s: %s", warm.name_of(self._model), start)
        self._starts.append(start)
        if self._cache is not None:
            outcomes.note(self._cache, warm.name_of(self._model), start.outcome)


class _Attempt(Observer):
    """Gathers what is stored of one capture."""

    def __init__(self, captured: capture.Capture, obstacle: str | None) -> None:
        self.capture, self.obstacle = captured, obstacle
        self.modes: Mapping[str, Any] = {}
        self.conditions: Mapping[str, str] = {}
        self.graphs = 0
        self._call: BareCall | None = None

    def note_captured(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._input_count, self._apart = len(inputs), Apart.of(module.graph, inputs)
        graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
        calls = {node.target: node for graph in graphs for node in graph.nodes if node.op == "call_function"}
        names = {target: op_name(node).partition(".")[0] for target, node in calls.items()}
        self._ops = {name for name in names.values() if "::" in name}
        for target, name in names.items():
            home = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
            if "::" not in name and home not in ("torch", "_operator", "builtins", "math"):
                self.obstacle = (
                    f"the graph calls {getattr(target, '__name__', target)}, which Dynamo has not looked into"
                )

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        if role == "forward":
            self.obstacle = "the call needs gradients"
        elif role == "inference":
            self._call = bare_call(graph_module, self._input_count)

    def compiled(self, run: aot.Run, role: Role) -> aot.Run:
        self._run = run
        return run

    def graph(self) -> warm.Graph:
        if not hasattr(self, "_run"):
            raise Unkeyable("there is no graph to compile")
        if self._call is None:
            raise Unkeyable("an output is a view of an input, or the graph holds a weight, or it has ordered effects")
        return warm.Graph(self._call, self._run, self._ops, self._apart)


class _Noting:
    """The backend as Dynamo sees it. Frames after a graph break are shared with other models that have this backend."""

    __name__ = "fxgraft"

    def __init__(self, backend: Backend, starter: Starter) -> None:
        self._backend, self._starter = backend, weakref.ref(starter)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        starter = self._starter()
        return self._backend(module, inputs) if starter is None else starter.compile_graph(module, inputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Noting) and other._backend is self._backend

    def __hash__(self) -> int:
        return id(self._backend)


def _obstacle(backend: Backend) -> str | None:
    if type(backend.observer) is not Observer:
        return "an observer is watching the stages"
    if callable(backend.compiler) or backend.offload is not None or backend.cuda_graphs:
        return "the backend has a compiler of the user's, a delegate or CUDA graphs"
    return None
