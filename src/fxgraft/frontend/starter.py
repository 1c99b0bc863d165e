"""What runs a call of a model that `fg.compile` was given: a stored capture, or else Dynamo."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch

from fxgraft._torch import versions
from fxgraft.capture import frame, global_state
from fxgraft.capture.dynamic_marks import marked_dynamic
from fxgraft.errors import headline
from fxgraft.frontend import warm
from fxgraft.frontend.capturer import ShortcutFailed
from fxgraft.frontend.captures import Captures
from fxgraft.frontend.fallbacks import Fallbacks
from fxgraft.frontend.options import Options
from fxgraft.frontend.start import Start
from fxgraft.frontend.start_log import StartLog

STARTER = "fxgraft_compiled"
"""The attribute that leads from what `fg.compile` returned to its `Starter`."""
IN_CALL = object()
running_method: ContextVar[object] = ContextVar("running_method", default=None)
"""What runs a compiled module's method, such as `generate`; `IN_CALL` within a call of a module that this makes."""

_MOST_VERSIONS = 4


class Starter:
    """Runs each call on the captures that were made of the model's code as it is now."""

    def __init__(self, model: Any, options: Options, starts: list[Start]) -> None:
        self.model, self.options, self.starts = model, options, starts
        self._no_shortcuts = None if versions.is_tested() else f"torch {torch.__version__} is newer than those tested"
        self._log = StartLog(warm.name_of(model), options.part, starts, options.cache())
        self._versions = [Captures(model, options, self._log, self._no_shortcuts)]
        self._fallbacks = Fallbacks(self._log, options.backend)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        output, dropped = self._call(args, kwargs), self.options.dropped
        return output if dropped is None else dropped.left_of(output)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_exporting() and (torch.compiler.is_dynamo_compiling() or not global_state.is_ordinary()):
            raise RuntimeError("torch.export would leave out the rules of a compiled model: use fg.export")
        if torch.compiler.is_dynamo_compiling():
            return self.model(*args, **kwargs)
        if self.options.released.weights:
            with self.options.released.as_parameters():
                return self._run_marked(args, kwargs)
        return self._run_marked(args, kwargs)

    def _run_marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = None if running_method.get() is None else running_method.set(IN_CALL)
        try:
            if self.options.dims is None:
                return self._run(args, kwargs, is_step=token is not None)
            with marked_dynamic(self.options.dims.find(args, kwargs)):
                return self._run(args, kwargs, is_step=False)
        finally:
            if token is not None:
                running_method.reset(token)

    def stored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[warm.StoredCapture | None, list[str]]:
        """Return the capture that a warm start would run, whichever script stored it, or why there is none."""
        return self._current().stored({"model": self.model, "args": args, "kwargs": kwargs})

    def _run(self, *call: Any, **options: Any) -> Any:
        return self._fallbacks.around(self._run_on_captures, *call, **options)

    def _run_on_captures(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_step: bool) -> Any:
        try:
            return self._current().run(args, kwargs, is_step)
        except ShortcutFailed as failed:
            error = headline(failed.__cause__ or failed)
        return self._run_the_long_way(error, args, kwargs)

    def _run_the_long_way(self, error: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Capture with no shortcuts. If Dynamo then has the same fault of its own, run eagerly."""
        reason = f"with them the capture raised {error}"
        plain = Captures(self.model, self.options, self._log, reason)
        try:
            result = plain.run(args, kwargs)
        except frame.InternalTorchDynamoError as again:
            if headline(again) != error or self.options.released.weights:
                raise
        else:
            self._no_shortcuts, self._versions = reason, [plain]
            return result
        result = self.model(*args, **kwargs)  # An error here is the model's own.
        plain.capturer.run_eagerly(f"Dynamo raised {error}")
        self._versions = [plain]
        return result

    def _current(self) -> Captures:
        for captures in self._versions:
            if captures.capturer.code.holds():
                return captures
        captures = Captures(self.model, self.options, self._log, self._no_shortcuts)
        self._versions = [captures, *self._versions[: _MOST_VERSIONS - 1]]
        return captures
