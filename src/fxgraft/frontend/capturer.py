"""Running a call under Dynamo with our hooks in it, and storing each capture that this makes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxgraft.backend import Backend, Compiled, progress
from fxgraft.capture import frame, global_state, isolation, later_frames
from fxgraft.capture.guards.live_code import LiveCode
from fxgraft.capture.module_calls import module_of, owner_of
from fxgraft.errors import headline
from fxgraft.frontend import warm
from fxgraft.frontend.background import Background
from fxgraft.frontend.options import Options
from fxgraft.frontend.start import Start
from fxgraft.frontend.start_log import StartLog
from fxgraft.frontend.storable import obstacle_in, ops_and_obstacle
from fxgraft.ops.prepared_values import RELEASED


class WouldCapture(BaseException):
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

    may_capture = True
    is_step = False
    """Whether a method such as `generate` made it, so that others will follow at other sizes."""
    errors: tuple[str, ...] = ()
    """What its captures for all sizes have raised. The second leaves out sizes of 1, and the third is Dynamo's own."""


class Capturer:
    """Has Dynamo capture one version of a model's code, and serves the frames that follow its graph breaks."""

    def __init__(
        self, model: Any, options: Options, log: StartLog, no_shortcuts: str | None, background: Background | None
    ) -> None:
        self._model, self._options, self._log = model, options, log
        self._no_shortcuts, self._background = no_shortcuts, background
        backend = self._backend = options.backend
        if no_shortcuts or not options.reuse_layers:
            self._backend = backend.replace(lowers_layers_once=False)
        begin = None if no_shortcuts else _weakly(self._begin)
        self._at_end = None if no_shortcuts else _weakly(self._end)
        dropped = options.dropped.names if options.dropped else ()
        self._told = {"dynamic": options.dynamic, "drop_in_training": dropped}
        self.function = frame.frame_function(model, begin, background.stop_if_copy if background else tuple, dropped)
        self._noting = _Noting(self._backend, weakref.ref(self))
        weakref.finalize(self, frame.forget, self.function.__code__).atexit = False
        self._cache = options.cache()
        self.obstacle = no_shortcuts or (obstacle_in(backend) if self._cache else "the cache is off")
        """Why no capture is stored or loaded, if so."""
        self.store = None if self.obstacle else self._store_for(model, self.function.__globals__)
        self._later: dict[types.CodeType, warm.WarmStarts] = {}
        """For the frames after graph breaks."""
        self.of_this_program = True
        """Unless so, those frames also get what another script has stored."""
        self.has_captured = False
        self.code = _own_code(model)
        """A guard on the code that the captures so far were made of."""
        self._attempt: _Attempt | None = None
        self._call = _Call()

    @functools.cached_property
    def _dynamo(self) -> Any:
        """Set Dynamo up at its first use, as that imports much which a warm start does not need."""
        dynamo = frame.under_dynamo(self._noting, self._options.dynamic, self._at_end)
        later_frames.watch(dynamo, self.function.__code__, _weakly(self._later_frame))
        return dynamo

    @functools.cached_property
    def _compiled(self) -> frame.ModelCall:
        return self._dynamo(self.function)

    @functools.cached_property
    def _whole(self) -> frame.ModelCall:
        return frame.whole_or_raising(self.function, self._noting, self._options.dynamic, self._at_end, RELEASED)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_step: bool, may_capture: bool = True) -> Any:
        """Make a call under Dynamo. If that has no code for it, raise `WouldCapture` unless it `may_capture`."""
        self._call.is_step, self._call.may_capture = is_step, may_capture
        try:
            return self._call_dynamo(args, kwargs)
        finally:
            self._call.may_capture = True

    def run_eagerly(self, reason: str) -> None:
        """Have every later call run the model as it is."""
        self._compiled = frame.call_eagerly
        self._report(Start(warm=False, not_stored=reason, eager=reason))

    def sizes_vary(self, is_step: bool) -> bool:
        """Return whether to capture for all sizes at once. Extra sizes and delegates are tied to the sizes they see."""
        is_left_to_us = self._options.dynamic is None and global_state.learns_sizes() and len(self._call.errors) < 2
        takes_any = not self._backend.sizes and self._backend.offload is None
        return is_step and is_left_to_us and takes_any and not torch.is_grad_enabled()

    def note(self, loaded: warm.StoredCapture) -> None:
        """Take note of a stored capture that is about to run."""
        self.code = self.code.extended(loaded.functions, loaded.classes)
        self._options.released.note(loaded.program)
        if loaded.frame.graph_break is not None:
            self._log.add_break(loaded.frame.graph_break)

    def call_of(self, loaded: warm.StoredCapture) -> frame.ModelCall:
        """Return what runs a stored capture of the model's own frame, and the frames that follow it."""
        call = loaded.frame.function(self.function, loaded.graph)
        return call if loaded.frame.graph_break is None else later_frames.watched(loaded.frame, call, self._dynamo)

    def _store_for(self, subject: Any, home: dict[str, Any]) -> warm.WarmStarts:
        assert self._cache is not None
        return warm.WarmStarts(self._cache, subject, home, self._backend, self._told)

    def _later_frame(self, later: later_frames.LaterFrame) -> Any:
        """Give a frame after a graph break a stored capture, or else have it captured so that it can be stored."""
        if self.store is None:
            return None if self._no_shortcuts else later.with_fewer_breaks()
        if (store := self._later.get(later.code)) is None:
            store = self._later[later.code] = self._store_for(later.code, later.globals)
        if (loaded := store.load(later.locals, self.of_this_program)) is not None:
            self.note(loaded)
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

    def _begin(self, context: Any) -> None:
        if not self._call.may_capture:
            raise WouldCapture
        self.has_captured = True
        progress.info("%s: capturing", self._log.name)
        attempt = self._open(context, self.store, None if self._options.reuse_layers else "reuse_layers is False")
        if self.sizes_vary(self._call.is_step):
            attempt.capture.vary_sizes(with_ones=not self._call.errors)
        module = module_of(self._model)
        self._backend.start_builds(() if module is None else module.parameters())

    def _open(self, context: Any, store: warm.WarmStarts | None, no_reuse: str | None) -> _Attempt:
        self._drop_attempt()
        attempt = self._attempt = _Attempt(frame.Capture(context, no_reuse), self.obstacle, store=store)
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
            if self.store is not None:
                self._log.amend([], "a graph after a graph break was captured out of our sight, as it is under DDP")
            return self._compile(module, inputs).call
        attempt.capture.note_traced()
        attempt.graphs += 1
        if attempt.graphs > 1:
            attempt.obstacle = "DistributedDataParallel has cut the graph at its buckets"
        elif attempt.obstacle is None:
            attempt.ops, attempt.obstacle = ops_and_obstacle(module)
        progress.info("%s: lowering and rewriting %d nodes", self._log.name, len(module.graph.nodes))
        attempt.is_in_backend = True
        with attempt.capture.compiling(), isolation.backward_at_once() if self._is_copy() else contextlib.nullcontext():
            compiled = self._compile(module, inputs, to_store=attempt.obstacle is None)
        attempt.is_in_backend = False
        progress.info("%s: finishing the build and the guards", self._log.name)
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
                obstacle = self._log.saving(functools.partial(store.save, attempt), is_later)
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
            self._log.amend(
                [f"in {where}, {miss}" for miss in misses], f"in {where}, {obstacle}" if is_named else obstacle
            )

    def _is_copy(self) -> bool:
        return self._background is not None and self._background.is_copy

    def _report(self, start: Start) -> None:
        if self._background is not None:
            self._background.stop_if_copy(start)
        self._log.report(start)


@dataclass(unsafe_hash=True)
class _Noting:
    """Stands for the backend in Dynamo. Frames after a graph break are shared among the models of one backend."""

    backend: Backend
    capturer: weakref.ref[Capturer] = field(compare=False)
    __name__ = "fxgraft"

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        capturer = self.capturer()
        return self.backend(module, inputs) if capturer is None else capturer.compile_graph(module, inputs)


def _weakly(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a method for Dynamo's tables, which must not keep the model alive."""
    reference = weakref.WeakMethod(method)
    return lambda argument: alive(argument) if (alive := reference()) else None


def _own_code(model: Any) -> LiveCode:
    """Return a guard on the function and the class that a call begins in."""
    function = model.forward if isinstance(model, nn.Module) else model
    owner = owner_of(model)
    function = getattr(function, "__func__", function)
    return LiveCode([function] if inspect.isfunction(function) else [], [type(owner)])
