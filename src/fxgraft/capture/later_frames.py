"""The frames that Dynamo meets after a graph break: capturing one with our hooks, or giving it stored code."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import convert_frame, decorators, eval_frame
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.exc import InternalTorchDynamoError
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._guards import CompileId

from fxgraft.capture.checkpoints import avoid_breaks
from fxgraft.capture.frame import CapturedFrame, ModelCall, Resume
from fxgraft.capture.guards.serialized import GuardCheck

_BETWEEN = (convert_frame.__file__, os.path.dirname(__file__))
"""The files of the frames between a call and the converter."""
_numbers = itertools.count()


class LaterFrame:
    """Holds a frame for which Dynamo has no code yet."""

    def __init__(self, frame: Any, convert: Callable[[Any], Any]) -> None:
        self._frame, self._convert = frame, convert
        self.code: types.CodeType = frame.f_code
        self.locals: Mapping[str, Any] = frame.f_locals
        self.globals: dict[str, Any] = frame.f_globals

    def captured(self, begin: Callable[[Any], object], give_up: Callable[[], None]) -> Any:
        """Have Dynamo convert it, and call `begin` as each trace starts. If that ends in a fault, do without."""
        fields = ("f_code", "f_globals", "f_locals", "f_builtins", "f_lasti", "f_lineno", "f_back")
        found = {name: getattr(self._frame, name, None) for name in fields}
        closure = _Announcing(self._frame.closure)
        closure.begin = begin
        try:
            return self._convert(types.SimpleNamespace(**found, closure=closure))
        except InternalTorchDynamoError:
            pass
        finally:
            give_up()
        return self._convert(self._frame)

    def with_fewer_breaks(self) -> Any:
        """Have Dynamo convert it with no hooks but those for checkpoints, or return None where they do nothing."""
        return self.captured(avoid_breaks, lambda: None) if torch.is_grad_enabled() else None

    def served(self, stored: CapturedFrame, graph: Callable[..., Any] | None, holds: GuardCheck) -> Any:
        """Return what has Dynamo run stored code in this frame's place, for each call for which `holds`."""
        added = stored.added_globals(self.globals, graph and torch.compiler.disable(graph))
        names = {name: f"__{name}_stored_{next(_numbers)}" for name in added}
        self.globals.update({names[name]: value for name, value in added.items()})
        for name, module in stored.imports.items():
            self.globals.setdefault(name, importlib.import_module(module))
        code = stored.code_within(self.globals).replace(
            co_names=tuple(names.get(name, name) for name in stored.code.co_names), co_filename=self.code.co_filename
        )
        weakref.finalize(code, _remove, self.globals, list(names.values())).atexit = False
        guards: Any = GuardManagerWrapper()
        guards.root.add_lambda_guard(holds, ["the guards of a stored capture"], None)
        guards.diff_guard_root, guards.global_scope, guards.closure_vars = guards.root, {"G": self.globals}, {}
        convert_frame.input_codes.add(self.code)  # So that `torch.compiler.reset` finds it.
        convert_frame.output_codes.add(code)
        convert_frame.orig_code_map[code] = self.code
        return wrap_guarded_code(GuardedCode(code, guards, CompileId(frame_id=0, frame_compile_id=0)))


def _remove(scope: dict[str, Any], names: list[str]) -> None:
    for name in names:
        scope.pop(name, None)


class _Announcing(tuple[types.CellType, ...]):
    """Stands for a frame's closure, which Dynamo goes through once a trace is set up and before it has begun."""

    begin: Callable[[Any], object]

    def __iter__(self) -> Iterator[types.CellType]:
        tx = sys._getframe(1).f_locals.get("self")
        if isinstance(tx, InstructionTranslator) and not hasattr(tx.output, "fxgraft_reuse"):
            self.begin(ComptimeContext(tx))
        return super().__iter__()


def watch(context: Any, own: types.CodeType | None, handle: Callable[[LaterFrame], Any]) -> None:
    """Hand each frame but `own` that one `torch.compile` is to convert to `handle`, whose result is Dynamo's."""
    converter = getattr(getattr(context, "callback", None), "_torchdynamo_orig_backend", None)
    if hasattr(converter, "_inner_convert"):
        converter._inner_convert = _Converter(converter._inner_convert, own, handle)  # type: ignore[union-attr]


class _Converter:
    def __init__(self, convert: Any, own: types.CodeType | None, handle: Callable[[LaterFrame], Any]) -> None:
        self._convert, self._own, self._handle = convert, weakref.ref(own) if own else lambda: None, handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._convert, name)

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        caller: Any = sys._getframe()
        while caller is not None and caller.f_code.co_filename.startswith(_BETWEEN):
            caller = caller.f_back
        if caller is not None and caller.f_code is decorators._nonrecursive_disable_wrapper_code:
            return ConvertFrameReturn(apply_to_code=False)  # Dynamo's own test for this does not see past our frames.
        is_left = frame.f_code is self._own() or frame.f_code in convert_frame.output_codes
        later = None if is_left else LaterFrame(frame, lambda frame: self._convert(frame, *args, **kwargs))
        return (later and self._handle(later)) or self._convert(frame, *args, **kwargs)


def watched(stored: CapturedFrame, call: Any, context: Callable[[ModelCall], ModelCall]) -> ModelCall:
    """Return a stored frame function that has a graph break, with Dynamo watching the frames under it."""
    resumed = [value.code for value in stored.held.values() if isinstance(value, Resume)]
    for code in (call.__code__, *resumed):  # All that is left of the frame function is to return.
        eval_frame.skip_code(code)
    return context(call)
