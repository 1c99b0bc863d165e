"""Running a model under Dynamo from a frame of our own, and taking what was captured out of the process."""

from __future__ import annotations

import builtins
import dis
import functools
import importlib
import inspect
import itertools
import logging
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import FailOnRecompileLimitHit, InternalTorchDynamoError, Unsupported
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.utils import orig_code_map
from torch._guards import Guard, TracingContext

from fxgraft.cache import objects
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.capture import sources
from fxgraft.capture.checkpoints import avoid_breaks
from fxgraft.capture.guards import expressions
from fxgraft.capture.guards.assumed import AssumedCall
from fxgraft.capture.guards.serialized import Describe, GuardCheck, SerializedGuards
from fxgraft.capture.outputs import Names
from fxgraft.capture.reuse.layer_reuse import Reuse
from fxgraft.capture.reuse.subscripts import STAND_INS
from fxgraft.capture.varying import VaryingSizes
from fxgraft.observer import GraphBreak
from fxgraft.runtime.collector import run_compile
from fxgraft.runtime.graph_breaks import OWN_FRAME, graph_break

__all__ = ["InternalTorchDynamoError"]

ModelCall = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Calls a model with `args` and `kwargs`."""

_numbers = itertools.count()


def frame_function(
    model: Any, begin: Callable[[Any], None] | None, uncompiled: Callable[[], object] = tuple, dropped: Names = ()
) -> Any:
    """Return a `ModelCall` with its own code object, so that Dynamo keeps what it compiles and learns apart.

    `begin` is given what makes a `Capture`, each time that Dynamo starts to trace the function. `uncompiled` is
    called where Dynamo lets the function run as it is. The outputs `dropped` are None in training.
    """
    at_trace_time: Any = comptime

    def hooked(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at_trace_time(begin, uncompiled)
        return model(*args, **kwargs)

    def dropping(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from fxgraft.capture import outputs  # A stored capture can guard on neither our globals nor a closure.

        at_trace_time(begin, uncompiled)
        return outputs.in_training(model, model(*args, **kwargs), ("the names",))

    function = dropping if dropped else call_eagerly if begin is None else hooked
    begin = begin or (lambda context: None)
    constants = tuple(dropped if value == ("the names",) else value for value in function.__code__.co_consts)
    code = function.__code__.replace(co_name=f"{OWN_FRAME}{next(_numbers)}", co_consts=constants)
    return types.FunctionType(code, _home(model), closure=function.__closure__)


def has_code_for(code: types.CodeType) -> bool:
    """Return whether Dynamo holds a capture of a frame function, as it does not after `torch.compiler.reset`."""
    return bool(eval_frame._debug_get_cache_entry_list(code))


def forget(code: types.CodeType) -> None:
    """Free what Dynamo has compiled for a frame function, which its tables would hold for ever."""
    eval_frame.reset_code(code)


def describe(code: types.CodeType) -> str:
    """Return the function that a frame belongs to, with its place."""
    name = code.co_name.removeprefix("torch_dynamo_resume_in_").rpartition("_at_")[0] or code.co_name
    return f"{name} ({code.co_filename}:{code.co_firstlineno})"


def call_eagerly(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _home(model: Any) -> dict[str, Any]:
    """Return the frame's globals. Dynamo reads any others through an import, which a script run by path would fail."""
    function = inspect.unwrap(model.forward if isinstance(model, torch.nn.Module) else model)
    home = getattr(function, "__globals__", {})
    importable = getattr(sys.modules.get(home.get("__name__", "")), "__dict__", None) is home
    return {"__name__": __name__, "__builtins__": builtins} if importable or not home else home


def under_dynamo(backend: Any, dynamic: bool | None, end: Callable[[Any], None] | None) -> Callable[..., ModelCall]:
    """Return what compiles a frame function. `end` is called with the guards of each compiled frame, before it runs."""
    context = torch._dynamo.optimize(backend, dynamic=dynamic, **{"guard_export_fn": end} if end else {})
    converter: Any = getattr(getattr(context, "callback", None), "_torchdynamo_orig_backend", None)
    if hasattr(converter, "_inner_convert"):
        converter._inner_convert = _Unhindered(converter._inner_convert)
    return context


def whole_or_raising(function: ModelCall, backend: Any, dynamic: bool | None, end: Any, why: str) -> ModelCall:
    """Compile a frame function so that none of it runs eagerly: a graph break and the recompile limit raise."""
    hooks = {"guard_export_fn": end} if end else {}
    compiled = torch._dynamo.optimize(backend, nopython=True, dynamic=dynamic, **hooks)(function)

    def call(*args: Any) -> Any:
        try:
            return compiled(*args)
        except (Unsupported, FailOnRecompileLimitHit) as error:
            raise NotWhole(f"This call would run eagerly, but {why}") from error

    return call


class NotWhole(RuntimeError):
    """A call cannot run in one graph, and must."""


class _Unhindered:
    """Stands before the converter of one `torch.compile`, and has it work under `run_compile`."""

    def __init__(self, convert: Any) -> None:
        self._convert = convert

    def __getattr__(self, name: str) -> Any:
        return getattr(self._convert, name)

    def __call__(self, frame: Any, *args: Any, skip: int = 0, **kwargs: Any) -> Any:
        return run_compile(self._convert, frame, *args, skip=skip + 2, **kwargs)


def _skip_unread_messages(effects: Any) -> None:
    """Dynamo formats a stack for each object that is mutated, as each layer's cache is, even if no log takes it."""
    is_logged = logging.getLogger("torch._dynamo.side_effects.__side_effects").isEnabledFor(logging.DEBUG)
    if not (is_logged or logging.getLogger("torch.__trace").handlers):
        effects._format_side_effect_message = lambda variable: ""


class Capture:
    """Follows one attempt of Dynamo's at the frame."""

    def __init__(self, context: Any, no_reuse: str | None) -> None:
        tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output, self.code = tx.output, tx.f_code
        self._globals, self.locals = tx.f_globals, tx.f_locals
        self._has_modes = bool(self._output.torch_function_mode_stack)
        self._class_attributes: list[tuple[int, str]] = []
        self.reuse = Reuse(tx, no_reuse)
        avoid_breaks(context)
        _skip_unread_messages(self._output.side_effects)
        self.varying: VaryingSizes | None = None

    def vary_sizes(self, with_ones: bool) -> None:
        self.varying = VaryingSizes(self._output.root_tx, self.reuse.values, with_ones)

    def compiling(self) -> AbstractContextManager[None]:
        """For a block, keep the settings that the graph was traced in."""
        return nullcontext() if self.varying is None else self.varying.compiling()

    def close(self) -> None:
        """Let go of the model and its inputs. Dynamo's own objects, which hold our hooks, may outlive the capture."""
        if self.varying is not None:
            self.varying.close()
        self.reuse.values.clear()
        self.reuse.unguarded.inlined.clear()
        self.reuse.unguarded.assumed_calls.clear()
        vars(self.reuse).clear()
        vars(self).clear()

    def classes(self) -> set[type]:
        """Return the classes that were read, and those of the objects that were."""
        values = map(self.reuse.reads.value, self.reuse.reads.evaluable())
        return {value if isinstance(value, type) else type(value) for value in values}

    def is_being_compiled(self) -> bool:
        context = TracingContext.try_get()
        return context is not None and context.guards_context.dynamo_guards is self._output.guards

    def owns(self, frame_guards: Any) -> bool:
        return frame_guards is self._output.guards

    def graph_break(self) -> GraphBreak | None:
        """Return where and why the graph ends before the frame does, if so."""
        ended = self._output.compile_subgraph_reason
        return graph_break(ended.reason, ended.user_stack) if ended.graph_break else None

    def assumed_tensors(self) -> dict[str, Any]:
        """Return the graph's constants that are results of functions under `assume_constant_result`, by name."""
        return {call.target: call.result for call in self.reuse.unguarded.assumed_calls if call.target}

    def note_traced(self) -> None:
        """Take note of the whole graph, before Dynamo builds its guards and drops its notes."""
        if self.varying is not None:
            self.varying.require_right_at_one()
        self._class_attributes = list(getattr(self._output, "mro_source_cache", ()))
        for guard in list(filter(expressions.holds_hooks, self._output.guards)):  # A later hook must lead to a capture.
            if "forward" in guard.name[-20:] and isinstance(self.reuse.values.value(guard.originating_source), dict):
                length = Guard(guard.originating_source, GuardBuilder.SEQUENCE_LENGTH, stack=guard.stack)
                self._output.guards.add(length, collect_debug_stack=False)

    def traced_code(self) -> list[types.CodeType]:
        ours = {id(code) for code in (self.code, *(function.__code__ for function in STAND_INS))}
        return [code for code in self._output.tracing_context.traced_code if id(code) not in ours]

    def frame(self, describe: Describe, tests: Sequence[str], is_later: bool) -> CapturedFrame:
        """Return the frame as data, once its guards are built, or raise `Unkeyable`. `tests` are guards of ours."""
        output, reuse = self._output, self.reuse
        code = convert_frame.output_codes.seen[-1]()
        if code is None or orig_code_map.get(code) is not self.code:
            raise Unkeyable("Dynamo wrote no code for the call")
        if self._has_modes or output.aotautograd_guards:
            raise Unkeyable("a torch function mode is on, or inputs that share storage are written")
        if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(code)):
            raise Unkeyable("the model assigns to a global")
        describe(self.code)  # It covers the functions that are defined in it.
        looked_up = self._class_attributes or getattr(output, "mro_source_cache", [])
        more = reuse.unguarded.across_processes(reuse.reads.evaluable(), looked_up)
        guards = SerializedGuards.of(output, reuse.values, more, tests, describe, is_later)
        assumed = [AssumedCall.of(call, reuse.reads) for call in reuse.unguarded.assumed_calls]
        texts = " ".join([template for _, template in guards.steps] + guards.tests + list(map(repr, assumed)))
        used = [name for name in output.installed_globals if name in code.co_names or f"G['{name}']" in texts]
        graph = next((name for name in used if name.startswith("__compiled_fn")), None)
        table = output.name_of_builtins_dict_key_in_fglobals
        held = {name: _portable(name, self._globals) for name in used if name not in (graph, table)}
        distinct = [call for at, call in enumerate(assumed) if call not in assumed[:at]]
        code = code.replace(co_consts=tuple(_Scope.of(value, self._globals) for value in code.co_consts))
        return CapturedFrame(
            code, graph, table, dict(output.import_sources), held, guards, distinct, self.graph_break()
        )


@dataclass(frozen=True)
class Resume:
    """Stands for a function that Dynamo wrote to go on after a graph break."""

    code: types.CodeType

    def within(self, scope: dict[str, Any]) -> Any:
        """Return the function, or what makes it from its closure if it has one, in no frame that Dynamo would trace."""
        make = functools.partial(types.FunctionType, self.code, scope, None, None)
        return make if self.code.co_freevars else make()


@dataclass(frozen=True)
class _Scope:
    """Stands for the globals of a function that the code makes: a module's, or with no name the frame's own."""

    module: str | None

    @staticmethod
    def of(constant: Any, own: dict[str, Any]) -> Any:
        if not isinstance(constant, dict):
            return constant
        if constant is own:
            return _Scope(None)
        if getattr(sys.modules.get(name := str(constant.get("__name__"))), "__dict__", None) is not constant:
            raise Unkeyable("the captured code holds a dict of this process")
        return _Scope(name)

    def within(self, home: dict[str, Any]) -> dict[str, Any]:
        return home if self.module is None else vars(importlib.import_module(self.module))


def _portable(name: str, scope: dict[str, Any]) -> Any:
    """Return what stands for a global that Dynamo has added. A named tuple's constructor reads only `tuple.__new__`."""
    value = scope[name]
    if name.startswith("__resume_at") and isinstance(value, types.FunctionType):
        made: dict[str, Any] = {"code": value.__code__, "f_globals": value.__globals__} | objects.closure(value)
        if made["f_globals"] is scope:
            return Resume(made["code"])
    is_scope = isinstance(value, dict) and str(value.get("__name__")).startswith("namedtuple_")
    if not is_scope and not isinstance(value, (type, types.ModuleType)):
        raise Unkeyable(f"the captured code holds {name.strip('_')}, a {type(value).__name__} of this process")
    return value


@dataclass(frozen=True)
class CapturedFrame:
    """Holds the code that Dynamo wrote in the frame's place, the names that it added to the globals, and its guards."""

    code: types.CodeType
    graph_name: str | None
    builtins_name: str
    imports: Mapping[str, str]
    held: Mapping[str, Any]
    guards: SerializedGuards
    assumed: Sequence[AssumedCall]
    graph_break: GraphBreak | None

    def check(self, home: dict[str, Any], frame_locals: Mapping[str, Any], describe: Describe) -> GuardCheck:
        """Return the test of later calls for a frame of this process with the globals `home`, or raise `Mismatch`."""
        return self.guards.bind(frame_locals, self._globals(home, None), describe)

    def assumed_tensors(self, home: dict[str, Any], frame_locals: Mapping[str, Any]) -> dict[Any, Any]:
        """Call the functions that were assumed to be constant, and return their results by name. Raise `Mismatch`."""
        evaluator = sources.Evaluator(frame_locals, self._globals(home, None))
        return {call.target: call.again(evaluator) for call in self.assumed}

    def function(self, function: Any, graph: Callable[..., Sequence[Any]] | None) -> ModelCall:
        """Return what runs in place of this process's frame function."""
        home = function.__globals__
        return types.FunctionType(self.code_within(home), self._globals(home, graph), closure=function.__closure__)

    def code_within(self, home: dict[str, Any]) -> types.CodeType:
        """Return the code for a frame of this process with the globals `home`."""
        constants = (value.within(home) if type(value) is _Scope else value for value in self.code.co_consts)
        return self.code.replace(co_consts=tuple(constants))

    def added_globals(self, home: dict[str, Any], graph: Callable[..., Sequence[Any]] | None) -> dict[str, Any]:
        """Return the globals that the code needs besides `home` and the `imports`."""
        held = {name: value.within(home) if type(value) is Resume else value for name, value in self.held.items()}
        return held | {self.builtins_name: vars(builtins)} | ({self.graph_name: graph} if self.graph_name else {})

    def _globals(self, home: dict[str, Any], graph: Callable[..., Sequence[Any]] | None) -> _Globals:
        scope = _Globals(self.added_globals(home, graph), __builtins__=builtins)
        scope.imports, scope.home = self.imports, home
        return scope


class _Globals(dict[str, Any]):
    imports: Mapping[str, str]
    home: Mapping[str, Any]

    def __missing__(self, name: str) -> Any:
        if name not in self.imports:
            return self.home[name]
        module = self[name] = importlib.import_module(self.imports[name])
        return module
