"""The captures of one version of a model: stored ones are tried first, and then Dynamo makes another."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import fx, nn

from fxgraft.backend import Backend, Compiled, progress
from fxgraft.cache import outcomes
from fxgraft.cache.store import Cache
from fxgraft.capture import frame, global_state, isolation, later_frames
from fxgraft.capture.guards.live_code import LiveCode
from fxgraft.capture.guards.serialized import GuardCheck
from fxgraft.errors import headline
from fxgraft.frontend import warm
from fxgraft.frontend.background import Background, Jobs, kind_of
from fxgraft.frontend.dims import NamedDims
from fxgraft.frontend.dropped import Dropped
from fxgraft.frontend.start import Start
from fxgraft.frontend.storable import obstacle_in, ops_and_obstacle
from fxgraft.ops.prepared_values import RELEASED
from fxgraft.runtime.collector import young_collections_only
from fxgraft.runtime.released import Released

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """Holds the arguments of one `fg.compile`."""

    backend: Backend
    dynamic: bool | None = None
    dims: NamedDims | None = None
    reuse_layers: bool = True
    jobs: Jobs | None = None
    """Set if compiles are to run in the background."""
    released: Released = field(default_factory=Released)
    part: str = ""
    """The path of the submodule, where they are used for one."""
    dropped: Dropped | None = None


class _TryStoredFirst(BaseException):
    """Leaves Dynamo as a capture is about to begin. It would take an `Exception` for a fault of its own."""


class ShortcutFailed(Exception):
    """A capture with our hooks in it has raised, before any of the call has run."""


@dataclass
class _Attempt(warm.Draft):
    """Holds a capture that is under way."""

    store: warm.WarmStarts | None = None
    graphs: int = 0
    thread: int = field(default_factory=threading.get_ident)
    is_in_backend: bool = False


class _Call(threading.local):
    """Holds what the hooks in Dynamo must know of this thread's call."""

    is_untried = False
    """Whether it has gone to Dynamo without a look at the stored captures."""
    is_step = False
    """Whether a method such as `generate` made it, so that others will follow at other sizes."""
    start: int | None = None
    """Where in `starts` it is, if it has one."""
    errors: tuple[str, ...] = ()
    """What its captures for all sizes have raised. The second leaves out sizes of 1, and the third is Dynamo's own."""


class Captures:
    """Holds the captures of a model, stored and Dynamo's, for one version of its code."""

    def __init__(self, model: Any, options: Options, starts: list[Start], no_shortcuts: str | None) -> None:
        self._model, self._options, self._starts, self._no_shortcuts = model, options, starts, no_shortcuts
        backend = self._backend = options.backend
        if no_shortcuts or not options.reuse_layers:
            self._backend = backend.replace(lowers_layers_once=False)
        begin, end = (None, None) if no_shortcuts else (_weakly(self._begin), _weakly(self._end))
        dropped = options.dropped.names if options.dropped else ()
        self._told = {"dynamic": options.dynamic, "drop_in_training": dropped}
        self._background: Background | None = None
        if options.jobs is not None and not backend.required:
            self._background = Background(warm.name_of(model), options.jobs, _weakly(self._report))
        uncompiled = self._background.stop_if_copy if self._background else tuple
        function = frame.frame_function(model, begin, uncompiled, dropped)
        self._function, self._noting, self._at_end = function, _Noting(self._backend, weakref.ref(self)), end
        weakref.finalize(self, frame.forget, function.__code__).atexit = False
        self._cache = None if global_state.caches_are_disabled() else Cache.of(backend.cache)
        self._obstacle = no_shortcuts or (obstacle_in(backend) if self._cache else "the cache is off")
        """Why no capture is stored or loaded, if so."""
        self._warm = None
        if self._cache and self._obstacle is None:
            self._warm = warm.WarmStarts(self._cache, model, function.__globals__, self._backend, self._told)
        self._later: dict[types.CodeType, warm.WarmStarts] = {}
        """For the frames after graph breaks."""
        self._awaited: Counter[int] = Counter()
        """For each start, how many of its captures will be stored when their backward graphs are compiled."""
        self._of_this_program = True
        self._loaded: list[tuple[GuardCheck, frame.ModelCall]] = []
        self._attempt: _Attempt | None = None
        self._has_captured = False
        self._call = _Call()
        self._lock = threading.RLock()
        self.code = _own_code(model)

    @functools.cached_property
    def _dynamo(self) -> Any:
        """Set Dynamo up at its first use, as that imports much which a warm start does not need."""
        dynamo = frame.under_dynamo(self._noting, self._options.dynamic, self._at_end, _weakly(self._at_limit))
        later_frames.watch(dynamo, self._function.__code__, _weakly(self._later_frame))
        return dynamo

    @functools.cached_property
    def _compiled(self) -> frame.ModelCall:
        return self._dynamo(self._function)

    @functools.cached_property
    def _whole(self) -> frame.ModelCall:
        return frame.whole_or_raising(self._function, self._noting, self._options.dynamic, self._at_end, RELEASED)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_step: bool = False) -> Any:
        given = {"model": self._model, "args": args, "kwargs": kwargs}
        self._call.is_step, self._call.start = is_step, None
        for serves, call in self._loaded:
            if serves(given):
                return call(self._model, args, kwargs)
        if self._warm is not None and (adopted := self._warm.adopt(given, self._function.__code__)) is not None:
            return self._take(adopted)(self._model, args, kwargs)
        if self._starts:
            return self._find_or_capture(given, args, kwargs)
        with young_collections_only():
            return self._find_or_capture(given, args, kwargs)

    def stored(self, given: Mapping[str, Any]) -> tuple[warm.StoredCapture | None, list[str]]:
        """Load the capture that a warm start would run, whichever script stored it, or return why there is none."""
        if self._warm is None:
            return None, [str(self._obstacle)]
        self._of_this_program = False
        if (loaded := self._warm.load(given, of_this_program=False)) is not None:
            self._take(loaded)
        return loaded, self._warm.take_misses(given)

    def run_eagerly(self, reason: str) -> None:
        """Have every later call run the model as it is."""
        self._compiled = frame.call_eagerly
        self._report(Start(warm=False, not_stored=reason, eager=reason))

    def _find_or_capture(self, given: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._background is not None and self._background.takes_calls(self._why_calls_wait()):
            return self._find_or_run_eagerly(self._background, given)
        if self._warm is None or not (self._warm.may_load or self._background):
            return self._call_dynamo(args, kwargs)
        if self._has_captured:  # Trying stored captures is too slow for each call that Dynamo has code for.
            self._call.is_untried = True
            try:
                return self._call_dynamo(args, kwargs)
            except _TryStoredFirst:
                pass
            finally:
                self._call.is_untried = False
        call = self._load(given)
        return self._call_dynamo(args, kwargs) if call is None else call(self._model, args, kwargs)

    def _load(self, given: Mapping[str, Any]) -> frame.ModelCall | None:
        assert self._warm is not None
        with self._lock:
            if self._background is not None and self._background.has_stored_more():
                self._warm.look_again()
            call = next((call for serves, call in self._loaded if serves(given)), None)
            if call is None and (loaded := self._warm.load(given)) is not None:
                if loaded.frame.graph_break is not None and self._options.released.weights:
                    raise frame.NotWhole(f"This call has a graph break, but {RELEASED}")
                if self._background is None or not self._background.take_reported():
                    self._report(Start(warm=True))
                self._note(loaded)
                call = self._take(loaded)
        return call

    def _is_copy(self) -> bool:
        return self._background is not None and self._background.is_copy

    def _why_calls_wait(self) -> str | None:
        if self._options.released.weights:
            return "its weights were released"
        if self._has_captured:
            return "an earlier call had to be captured in this process"
        return self._obstacle and f"its captures cannot be handed over, as {self._obstacle}"

    def _find_or_run_eagerly(self, background: Background, given: Mapping[str, Any]) -> Any:
        kind, call, job = kind_of(given, self._sizes_vary()), None, None
        with self._lock:
            if not background.has_tried(kind) and (call := self._load(given)) is None:
                job = background.start(kind, functools.partial(self._capture_in_copy, given))
        try:
            return (call or frame.call_eagerly)(self._model, given["args"], given["kwargs"])
        except Exception:
            if job is not None:  # A call that the model refuses is not worth a compile.
                job.cancel()
            raise

    def _capture_in_copy(self, given: Mapping[str, Any], finish: Callable[[Start | None], NoReturn]) -> NoReturn:
        """Store a capture for the call, unless an earlier copy has. `_report` ends the process before the call runs."""
        assert self._warm is not None
        self._warm.look_again()
        if self._warm.load(given) is not None:
            finish(None)
        try:
            with young_collections_only():
                self._call_dynamo(given["args"], given["kwargs"])
        except ShortcutFailed as failed:
            finish(Start(warm=False, not_stored=f"it raised {headline(failed.__cause__ or failed)}"))
        raise AssertionError("The call has run in the compiling process")

    def _note(self, loaded: warm.StoredCapture) -> None:
        self.code = self.code.extended(loaded.functions, loaded.classes)
        self._options.released.note(loaded.program)
        if loaded.frame.graph_break is not None and self._call.start is not None:
            start = self._starts[self._call.start]
            self._starts[self._call.start] = replace(
                start, graph_breaks=[*start.graph_breaks, loaded.frame.graph_break]
            )

    def _take(self, loaded: warm.StoredCapture) -> frame.ModelCall:
        """Have a stored capture run the calls that it serves."""
        call = loaded.frame.function(self._function, loaded.graph)
        if loaded.frame.graph_break is not None:
            call = later_frames.watched(loaded.frame, call, self._dynamo)
        self._loaded.append((loaded.serves, call))
        return call

    def _later_frame(self, later: later_frames.LaterFrame) -> Any:
        """Give a frame after a graph break a stored capture, or else have it captured so that it can be stored."""
        if self._cache is None or self._warm is None:
            return None if self._no_shortcuts else later.with_fewer_breaks()
        if (store := self._later.get(later.code)) is None:
            store = warm.WarmStarts(self._cache, later.code, later.globals, self._backend, self._told)
            self._later[later.code] = store
        if (loaded := store.load(later.locals, self._of_this_program)) is not None:
            self._note(loaded)
            return later.served(loaded.frame, loaded.graph, loaded.serves)
        return later.captured(
            lambda context: self._open(context, store, "it follows a graph break"), self._drop_attempt
        )

    def _call_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return (self._whole if self._options.released.weights else self._compiled)(self._model, args, kwargs)
        except Exception as error:
            attempt = self._attempt
            if attempt is None or attempt.thread != threading.get_ident():
                raise
            self._attempt = None
            sizes_varied = attempt.capture.varying is not None and attempt.capture.varying.is_on
            attempt.capture.close()
            if not sizes_varied:
                if attempt.is_in_backend:
                    raise
                raise ShortcutFailed from error
            self._call.errors += (headline(isolation.cause_of(error)),)
        try:
            return self._call_dynamo(args, kwargs)
        finally:
            self._call.errors = ()

    def _sizes_vary(self) -> bool:
        """Return whether to capture for all sizes at once. Extra sizes and delegates are tied to the sizes they see."""
        is_left_to_us = self._options.dynamic is None and global_state.learns_sizes() and len(self._call.errors) < 2
        takes_any = not self._backend.sizes and self._backend.offload is None
        return self._call.is_step and is_left_to_us and takes_any and not torch.is_grad_enabled()

    def _begin(self, context: Any) -> None:
        if self._call.is_untried:
            raise _TryStoredFirst
        self._has_captured = True
        progress.info("%s: capturing", warm.name_of(self._model))
        attempt = self._open(context, self._warm, None if self._options.reuse_layers else "reuse_layers is False")
        if self._sizes_vary():
            attempt.capture.vary_sizes(with_ones=not self._call.errors)
        owner = getattr(self._model, "__self__", self._model)
        self._backend.start_builds(owner.parameters() if isinstance(owner, nn.Module) else ())

    def _open(self, context: Any, store: warm.WarmStarts | None, no_reuse: str | None) -> _Attempt:
        self._drop_attempt()
        attempt = self._attempt = _Attempt(frame.Capture(context, no_reuse), self._obstacle, store=store)
        if store is not None:
            store.begin(attempt)
        return attempt

    def _drop_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            attempt.capture.close()

    def compile_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        attempt = self._attempt
        if self._no_shortcuts:
            call = self._compile(module, inputs).call
            self._report(Start(warm=False, not_stored=self._no_shortcuts, no_shortcuts=self._no_shortcuts))
            return call
        if attempt is None or not attempt.capture.is_being_compiled():
            if self._warm is not None:
                self._amend([], "a graph after a graph break was captured out of our sight, as it is under DDP")
            return self._compile(module, inputs).call
        attempt.capture.note_traced()
        attempt.graphs += 1
        if attempt.graphs > 1:
            attempt.obstacle = "DistributedDataParallel has cut the graph at its buckets"
        elif attempt.obstacle is None:
            attempt.ops, attempt.obstacle = ops_and_obstacle(module)
        progress.info("%s: lowering and rewriting %d nodes", warm.name_of(self._model), len(module.graph.nodes))
        attempt.is_in_backend = True
        with attempt.capture.compiling(), isolation.backward_at_once() if self._is_copy() else contextlib.nullcontext():
            compiled = self._compile(module, inputs, to_store=attempt.obstacle is None)
        attempt.is_in_backend = False
        progress.info("%s: finishing the build and the guards", warm.name_of(self._model))
        if attempt.obstacle is None:
            attempt.program, attempt.obstacle = compiled.program, compiled.not_storable
        return compiled.call

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], to_store: bool = False) -> Compiled:
        compiled = self._backend.compile_graph(module, inputs, to_store)
        self._options.released.note(compiled.program)
        return compiled

    def _end(self, frame_guards: Any) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        store, obstacle = attempt.store, attempt.obstacle
        with contextlib.closing(attempt.capture) as captured:
            is_later, where = store is not None and store.is_later, frame.describe(captured.code)
            if not captured.owns(frame_guards):
                obstacle = "Dynamo has given up on the call's own frame"
            elif obstacle is None and store is not None:
                position = self._call.start if is_later and self._call.start is not None else len(self._starts)
                obstacle = store.save(attempt, functools.partial(_at_backward, self._starts, self._awaited, position))
                self._awaited[position] += obstacle == warm.AWAITS_BACKWARD
                if self._is_copy() and captured.graph_break() is not None:
                    obstacle = "what follows a graph break can be captured only by running the model"
            self.code = self.code.extended(captured.reuse.unguarded.inlined, captured.classes())
            tallies = captured.reuse.tallies.items()
            layers = {kind.__name__: tally for kind, tally in tallies if tally.traced + tally.reused > 1}
            misses = store.take_misses(captured.locals) if store else ()
        if not is_later:
            self._report(Start(False, misses, obstacle, layers, not_general=next(reversed(self._call.errors), None)))
        else:
            is_named = obstacle not in (None, warm.AWAITS_BACKWARD)
            self._amend([f"in {where}, {miss}" for miss in misses], f"in {where}, {obstacle}" if is_named else obstacle)

    def _amend(self, misses: Sequence[str], obstacle: str | None) -> None:
        """Count the capture of a frame after a graph break toward the present call's start."""
        if self._call.start is None:
            self._report(Start(False, misses, obstacle))
            return
        old = self._starts[self._call.start]
        obstacle = (old.not_stored != warm.AWAITS_BACKWARD and old.not_stored) or obstacle or old.not_stored
        start = self._starts[self._call.start] = replace(
            old, warm=False, misses=old.misses or misses, not_stored=obstacle
        )
        if start != old and self._cache is not None:
            log.info("%s: %s", warm.name_of(self._model), start)
            outcomes.note(self._cache, warm.name_of(self._model), start.outcome)

    def _at_limit(self, reason: str) -> None:
        self._report(Start(warm=False, not_stored=reason, eager=f"{reason}, and no compiled version serves this call"))

    def _report(self, start: Start) -> None:
        if self._background is not None:
            self._background.stop_if_copy(start)
        start = replace(start, part=self._options.part)
        falls_back = start.eager or start.no_shortcuts or start.not_general
        is_news = falls_back and all(seen.outcome != start.outcome for seen in self._starts)
        log.log(logging.WARNING if is_news else logging.INFO, "%s: %s", warm.name_of(self._model), start)
        self._call.start = len(self._starts)
        self._starts.append(start)
        if self._cache is not None:
            outcomes.note(self._cache, warm.name_of(self._model), start.outcome)


@dataclass(unsafe_hash=True)
class _Noting:
    """Stands for the backend in Dynamo. Frames after a graph break are shared among the models of one backend."""

    backend: Backend
    captures: weakref.ref[Captures] = field(compare=False)
    __name__ = "fxgraft"

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        captures = self.captures()
        return self.backend(module, inputs) if captures is None else captures.compile_graph(module, inputs)


def _at_backward(starts: list[Start], awaited: Counter[int], position: int, obstacle: str | None) -> None:
    """Note that a capture which waited for its backward graph has been stored, or why not."""
    awaited[position] -= 1
    if starts[position].not_stored == warm.AWAITS_BACKWARD and (obstacle or not awaited[position]):
        starts[position] = replace(starts[position], not_stored=obstacle)


def _weakly(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a method for Dynamo's tables, which must not keep the model alive."""
    reference = weakref.WeakMethod(method)
    return lambda argument: alive(argument) if (alive := reference()) else None


def _own_code(model: Any) -> LiveCode:
    """Return a guard on the function and the class that a call begins in."""
    function = model.forward if isinstance(model, nn.Module) else model
    owner = getattr(function, "__self__", model)
    function = getattr(function, "__func__", function)
    return LiveCode([function] if inspect.isfunction(function) else [], [type(owner)])
