"""What runs a call of a model that `fg.compile` was given: a stored capture, or else Dynamo."""

from __future__ import annotations

import contextlib
import inspect
import logging
import threading
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxgraft._torch import versions
from fxgraft.backend import Backend
from fxgraft.cache import outcomes
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.store import Cache
from fxgraft.capture import frame, global_state
from fxgraft.capture.dynamic_marks import marked_dynamic
from fxgraft.capture.guards.expressions import UnknownGuard
from fxgraft.capture.guards.live_code import LiveCode
from fxgraft.capture.reuse.layer_reuse import Tally
from fxgraft.errors import headline
from fxgraft.frontend import warm
from fxgraft.frontend.dims import NamedDims
from fxgraft.frontend.storable import ops_and_obstacle
from fxgraft.observer import Observer
from fxgraft.runtime.collector import young_collections_only

log = logging.getLogger(__name__)

_MOST_VERSIONS = 4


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
    no_shortcuts: str | None = None
    """Why layer reuse and the warm start were both off."""
    eager: str | None = None
    """Why the model runs eagerly, with no rule applied."""

    @property
    def outcome(self) -> str:
        if self.warm:
            return "warm start"
        if self.eager:
            return f"runs eagerly, because {self.eager}"
        if self.no_shortcuts:
            return f"captured with no layer reused and nothing stored, because {self.no_shortcuts}"
        text = "captured" + (f", because {'; '.join(dict.fromkeys(self.misses))}" if self.misses else "")
        return f"{text}. Not stored, because {self.not_stored}" if self.not_stored else text

    def __str__(self) -> str:
        lines = [
            f"  {name}: {tally.traced} traced, {tally.reused} reused"
            + (f" ({tally.reason})" if tally.traced > 1 and tally.reason else "")
            for name, tally in self.layers.items()
        ]
        return "\n".join([self.outcome, *lines])


@dataclass(frozen=True)
class Options:
    """The arguments of one `fg.compile`."""

    backend: Backend
    dynamic: bool | None = None
    dims: NamedDims | None = None
    reuse_layers: bool = True


class Starter:
    """Runs each call on the captures that were made of the model's code as it is now."""

    def __init__(self, model: Any, options: Options, starts: list[Start]) -> None:
        self._model, self._options, self._starts = model, options, starts
        self._no_shortcuts = None if versions.is_tested() else f"torch {torch.__version__} is newer than those tested"
        self._versions = [_Captures(model, options, starts, self._no_shortcuts)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._model(*args, **kwargs)
        if self._options.dims is None:
            return self._run(args, kwargs)
        with marked_dynamic(self._options.dims.find(args, kwargs)):
            return self._run(args, kwargs)

    def stored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[warm.Loaded | None, list[str]]:
        """Return the capture that a warm start would run, whichever script stored it, or why there is none."""
        return self._current().stored({"model": self._model, "args": args, "kwargs": kwargs})

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._current().run(args, kwargs)
        except _ShortcutFailed as failed:
            error = headline(failed.__cause__ or failed)
        return self._run_the_long_way(error, args, kwargs)

    def _run_the_long_way(self, error: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Capture with no shortcuts. If Dynamo then has the same fault of its own, run eagerly."""
        reason = f"with them the capture raised {error}"
        plain = _Captures(self._model, self._options, self._starts, reason)
        try:
            result = plain.run(args, kwargs)
        except frame.InternalTorchDynamoError as again:
            if headline(again) != error:
                raise
        else:
            self._no_shortcuts, self._versions = reason, [plain]
            return result
        result = self._model(*args, **kwargs)  # An error here is the model's own.
        plain.run_eagerly(f"Dynamo raised {error}")
        self._versions = [plain]
        return result

    def _current(self) -> _Captures:
        for captures in self._versions:
            if captures.code.holds():
                return captures
        captures = _Captures(self._model, self._options, self._starts, self._no_shortcuts)
        self._versions = [captures, *self._versions[: _MOST_VERSIONS - 1]]
        return captures


class _TryStoredFirst(BaseException):
    """Leaves Dynamo as a capture is about to begin. It would take an `Exception` for a fault of its own."""


class _ShortcutFailed(Exception):
    """A capture with our hooks in it has raised, before any of the call has run."""


@dataclass
class _Attempt:
    """A capture that is under way."""

    capture: frame.Capture
    obstacle: str | None
    """Why it cannot be stored."""
    draft: warm.Draft | None = None
    graphs: int = 0
    thread: int = field(default_factory=threading.get_ident)
    is_in_backend: bool = False


class _Captures:
    """The captures of a model, stored and Dynamo's, that hold for one version of its code."""

    def __init__(self, model: Any, options: Options, starts: list[Start], no_shortcuts: str | None) -> None:
        self._model, self._options, self._starts, self._no_shortcuts = model, options, starts, no_shortcuts
        backend = self._backend = options.backend
        if no_shortcuts or not options.reuse_layers:
            self._backend = backend.replace(lowers_layers_once=False)
        this = weakref.proxy(self)  # Dynamo's tables must not keep the model alive.
        function = frame.frame_function(model, None if no_shortcuts else lambda context: this._begin(context))
        end = None if no_shortcuts else _weakly(self._end)
        self._compiled = frame.under_dynamo(function, _Noting(self._backend, self), options.dynamic, end)
        weakref.finalize(self, frame.forget, function.__code__).atexit = False
        self._cache = None if global_state.caches_are_disabled() else Cache.of(backend.cache)
        self._warm = None
        if self._cache and not no_shortcuts:
            self._warm = warm.WarmStarts(self._cache, model, function, self._backend, options.dynamic)
        self._loaded: list[warm.Loaded] = []
        self._attempt: _Attempt | None = None
        self._has_captured = False
        self._untried: set[int] = set()
        """The threads whose call has gone to Dynamo without a look at the stored captures."""
        self._lock = threading.RLock()
        self._functions, self._classes = _own_code(model)
        self.code = LiveCode(self._functions, self._classes)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {"model": self._model, "args": args, "kwargs": kwargs}
        for loaded in self._loaded:
            if loaded.serves(given):
                return self._call_stored(loaded, args, kwargs)
        if self._starts:
            return self._find_or_capture(given, args, kwargs)
        with young_collections_only():
            return self._find_or_capture(given, args, kwargs)

    def stored(self, given: Mapping[str, Any]) -> tuple[warm.Loaded | None, list[str]]:
        if self._warm is None or obstacle_in(self._backend):
            return None, [self._no_shortcuts or obstacle_in(self._backend) or "the cache is off"]
        return self._warm.load(given, of_this_program=False), self._warm.take_misses()

    def run_eagerly(self, reason: str) -> None:
        """Have every later call run the model as it is."""
        self._compiled = lambda model, args, kwargs: model(*args, **kwargs)
        self._report(Start(warm=False, not_stored=reason, eager=reason))

    def _find_or_capture(self, given: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._warm is None or not self._warm.may_load or obstacle_in(self._backend):
            return self._call_dynamo(args, kwargs)
        if self._has_captured:  # Trying stored captures is too slow for each call that Dynamo has code for.
            self._untried.add(threading.get_ident())
            try:
                return self._call_dynamo(args, kwargs)
            except _TryStoredFirst:
                pass
            finally:
                self._untried.discard(threading.get_ident())
        with self._lock:
            loaded = next((loaded for loaded in self._loaded if loaded.serves(given)), None)
            if loaded is None and (loaded := self._warm.load(given)) is not None:
                self._watch_code(loaded.functions, loaded.classes)
                self._loaded.append(loaded)
                self._report(Start(warm=True))
        return self._call_dynamo(args, kwargs) if loaded is None else self._call_stored(loaded, args, kwargs)

    def _call_stored(self, loaded: warm.Loaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.suppress(warm.Overlapping):
            return loaded.call(self._model, args, kwargs)
        return self._call_dynamo(args, kwargs)

    def _call_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._compiled(self._model, args, kwargs)
        except Exception as error:
            attempt = self._attempt
            if attempt is None or attempt.thread != threading.get_ident():
                raise
            self._attempt = None
            attempt.capture.close()
            if attempt.is_in_backend:
                raise
            raise _ShortcutFailed from error

    def _begin(self, context: Any) -> None:
        if threading.get_ident() in self._untried:
            raise _TryStoredFirst
        self._has_captured = True
        if self._attempt is not None:
            self._attempt.capture.close()
        no_reuse = None if self._options.reuse_layers else "reuse_layers is False"
        obstacle = obstacle_in(self._backend) if self._warm else "the cache is off"
        attempt = self._attempt = _Attempt(frame.Capture(context, no_reuse), obstacle)
        if self._warm is not None and obstacle is None:
            try:
                attempt.draft = warm.Draft(global_state.modes(), self._warm.conditions())
            except Unkeyable as error:
                attempt.obstacle = str(error)
        self._backend.piece_compiler.start()

    def compile_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        attempt, backend = self._attempt, self._backend
        if self._no_shortcuts:
            call = backend(module, inputs)
            self._report(Start(warm=False, not_stored=self._no_shortcuts, no_shortcuts=self._no_shortcuts))
            return call
        if attempt is None or not attempt.capture.is_being_compiled():
            return backend(module, inputs)
        attempt.capture.note_traced()
        attempt.graphs += 1
        if attempt.graphs > 1:
            attempt.obstacle = "DistributedDataParallel has cut the graph at its buckets"
        elif attempt.draft is not None:
            attempt.draft.ops, attempt.obstacle = ops_and_obstacle(module)
        attempt.is_in_backend = True
        compiled = backend.compile_graph(module, inputs, to_store=attempt.obstacle is None)
        attempt.is_in_backend = False
        if attempt.draft is not None and attempt.obstacle is None:
            attempt.draft.program, attempt.obstacle = compiled.program, compiled.not_storable
        return compiled.call

    def _end(self, frame_guards: Any) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        with contextlib.closing(attempt.capture) as captured:
            obstacle = attempt.obstacle
            if not captured.is_whole(frame_guards):
                obstacle = "the model has a graph break"
            elif obstacle is None:
                obstacle = self._store(attempt)
            self._watch_code(captured.reuse.inlined.functions, captured.classes())
            tallies = captured.reuse.tallies.items()
            layers = {kind.__name__: tally for kind, tally in tallies if tally.traced + tally.reused > 1}
        self._report(Start(False, self._warm.take_misses() if self._warm else (), obstacle, layers))

    def _store(self, attempt: _Attempt) -> str | None:
        """Store a capture, or return why it cannot be."""
        assert self._warm is not None and attempt.draft is not None
        try:
            self._warm.save(attempt.capture, attempt.draft)
        except (Unkeyable, UnknownGuard, frame.NotPortable) as error:
            return str(error)
        except Exception as error:
            log.debug("The capture could not be stored", exc_info=True)
            return headline(error)
        return None

    def _watch_code(self, functions: Collection[types.FunctionType], classes: Collection[type]) -> None:
        self._functions.update(functions)
        self._classes.update(classes)
        self.code = LiveCode(self._functions, self._classes)

    def _report(self, start: Start) -> None:
        is_news = (start.eager or start.no_shortcuts) and all(seen.outcome != start.outcome for seen in self._starts)
        log.log(logging.WARNING if is_news else logging.INFO, "%s: %s", warm.name_of(self._model), start)
        self._starts.append(start)
        if self._cache is not None:
            outcomes.note(self._cache, warm.name_of(self._model), start.outcome)


class _Noting:
    """The backend as Dynamo sees it. Frames after a graph break are shared with other models that have this backend."""

    __name__ = "fxgraft"

    def __init__(self, backend: Backend, captures: _Captures) -> None:
        self.backend, self._captures = backend, weakref.ref(captures)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        captures = self._captures()
        return self.backend(module, inputs) if captures is None else captures.compile_graph(module, inputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Noting) and other.backend is self.backend

    def __hash__(self) -> int:
        return id(self.backend)


def obstacle_in(backend: Backend) -> str | None:
    """Return why no capture is stored for this backend, if so."""
    if type(backend.observer) is not Observer:
        return "an observer is watching the stages"
    if not backend.piece_compiler.is_built_in or backend.offload is not None or backend.cuda_graphs:
        return "the backend has a compiler of the user's, a delegate or CUDA graphs"
    return None


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)
    return lambda argument: alive(argument) if (alive := reference()) else None


def _own_code(model: Any) -> tuple[set[types.FunctionType], set[type]]:
    """Return the function and the class that a call begins in."""
    function = model.forward if isinstance(model, nn.Module) else model
    owner = getattr(function, "__self__", model)
    function = getattr(function, "__func__", function)
    return {function} if inspect.isfunction(function) else set(), {type(owner)}
