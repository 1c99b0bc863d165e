"""Finding what runs a call: a capture that is loaded or stored, or else Dynamo, here or in a copy of the process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from fxgraft.capture import frame
from fxgraft.capture.guards.serialized import GuardCheck
from fxgraft.errors import headline
from fxgraft.frontend import warm
from fxgraft.frontend.background import Background, kind_of
from fxgraft.frontend.capturer import Capturer, ShortcutFailed, WouldCapture
from fxgraft.frontend.options import Options
from fxgraft.frontend.start import Start
from fxgraft.frontend.start_log import StartLog
from fxgraft.ops.prepared_values import RELEASED
from fxgraft.runtime.collector import run_compile, young_collections_only


class Captures:
    """Holds the captures of a model, stored and Dynamo's, for one version of its code."""

    def __init__(self, model: Any, options: Options, log: StartLog, no_shortcuts: str | None) -> None:
        self._model, self._options, self._log = model, options, log
        self._background: Background | None = None
        if options.jobs is not None and not options.backend.required:
            self._background = Background(options.jobs, log)
        self.capturer = Capturer(model, options, log, no_shortcuts, self._background)
        self._store = self.capturer.store
        self._loaded: list[tuple[GuardCheck, frame.ModelCall]] = []
        self._lock = threading.RLock()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_step: bool = False) -> Any:
        given = {"model": self._model, "args": args, "kwargs": kwargs}
        self._log.begin_call()
        for serves, call in self._loaded:
            if serves(given):
                return call(self._model, args, kwargs)
        if self._store is not None and (adopted := self._store.adopt(given, self.capturer.function.__code__)):
            return self._take(adopted)(self._model, args, kwargs)
        if self._log.starts:
            return self._find_or_capture(given, is_step)
        with young_collections_only():
            return self._find_or_capture(given, is_step)

    def stored(self, given: Mapping[str, Any]) -> tuple[warm.StoredCapture | None, list[str]]:
        """Load the capture that a warm start would run, whichever script stored it, or return why there is none."""
        if self._store is None:
            return None, [str(self.capturer.obstacle)]
        self.capturer.of_this_program = False
        if (loaded := self._store.load(given, of_this_program=False)) is not None:
            self._take(loaded)
        return loaded, self._store.take_misses(given)

    def _find_or_capture(self, given: Mapping[str, Any], is_step: bool) -> Any:
        args, kwargs = given["args"], given["kwargs"]
        if self._background is not None and self._background.takes_calls(self._why_calls_wait()):
            return self._find_or_run_eagerly(self._background, given, is_step)
        if self._store is None or not (self._store.may_load or self._background):
            return self.capturer.run(args, kwargs, is_step)
        if self.capturer.has_captured:  # Trying stored captures is too slow for each call that Dynamo has code for.
            try:
                return self.capturer.run(args, kwargs, is_step, may_capture=False)
            except WouldCapture:
                pass
        call = self._load(given)
        return self.capturer.run(args, kwargs, is_step) if call is None else call(self._model, args, kwargs)

    def _load(self, given: Mapping[str, Any]) -> frame.ModelCall | None:
        assert self._store is not None
        with self._lock:
            if self._background is not None and self._background.has_stored_more():
                self._store.look_again()
            call = next((call for serves, call in self._loaded if serves(given)), None)
            if call is None and (loaded := run_compile(self._store.load, given)) is not None:
                if loaded.frame.graph_break is not None and self._options.released.weights:
                    raise frame.NotWhole(f"This call has a graph break, but {RELEASED}")
                if self._background is None or not self._background.take_reported():
                    self._log.report(Start(warm=True))
                self.capturer.note(loaded)
                call = self._take(loaded)
        return call

    def _take(self, loaded: warm.StoredCapture) -> frame.ModelCall:
        """Have a stored capture run the calls that it serves."""
        self._loaded.append((loaded.serves, call := self.capturer.call_of(loaded)))
        return call

    def _why_calls_wait(self) -> str | None:
        if self._options.released.weights:
            return "its weights were released"
        if self.capturer.has_captured:
            return "an earlier call had to be captured in this process"
        return self.capturer.obstacle and f"its captures cannot be handed over, as {self.capturer.obstacle}"

    def _find_or_run_eagerly(self, background: Background, given: Mapping[str, Any], is_step: bool) -> Any:
        kind, call, job = kind_of(given, self.capturer.sizes_vary(is_step)), None, None
        with background.jobs.request():
            with self._lock:
                if not background.has_tried(kind) and (call := self._load(given)) is None:
                    job = background.start(kind, functools.partial(self._capture_in_copy, given, is_step))
            try:
                return (call or frame.call_eagerly)(self._model, given["args"], given["kwargs"])
            except Exception:
                if job is not None:  # A call that the model refuses is not worth a compile.
                    job.cancel()
                raise

    def _capture_in_copy(
        self, given: Mapping[str, Any], is_step: bool, finish: Callable[[Start | None], NoReturn]
    ) -> NoReturn:
        """Store a capture for the call, unless an earlier copy has. The process ends before the call runs."""
        assert self._store is not None
        self._store.look_again()
        if self._store.load(given) is not None:
            finish(None)
        try:
            with young_collections_only():
                self.capturer.run(given["args"], given["kwargs"], is_step)
        except ShortcutFailed as failed:
            finish(Start(warm=False, not_stored=f"it raised {headline(failed.__cause__ or failed)}"))
        raise AssertionError("The call has run in the compiling process")
