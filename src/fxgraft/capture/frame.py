"""Running a model under Dynamo from a frame of our own, and taking what was captured out of the process."""

from __future__ import annotations

import builtins
import dis
import importlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import InternalTorchDynamoError
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.utils import orig_code_map
from torch._guards import Guard, TracingContext

from fxgraft.capture.guards import expressions, unguarded
from fxgraft.capture.guards.serialized import Check, Describe, SerializedGuards
from fxgraft.capture.reuse.layer_reuse import Reuse

__all__ = ["InternalTorchDynamoError"]

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Calls a model with `args` and `kwargs`."""

_OUR_LOCALS = ("L['at_trace_time']", "L['begin']")
_numbers = itertools.count()


class NotPortable(Exception):
    """A capture holds something that exists only in this process."""


def frame_function(model: Any, begin: Callable[[Any], None] | None) -> Any:
    """A `Call` with a code object of its own, so that Dynamo keeps what it compiles and learns apart from others.

    `begin` is given what makes a `Capture`, each time that Dynamo starts to trace the function.
    """
    return _own_copy(_plain_frame if begin is None else _frame(begin), _home(model))


def forget(code: types.CodeType) -> None:
    """Free what Dynamo has compiled for a frame function, which its tables would hold for ever."""
    eval_frame.reset_code(code)


def _plain_frame(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _frame(begin: Callable[[Any], None]) -> Any:
    at_trace_time = comptime

    def call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at_trace_time(begin)
        return model(*args, **kwargs)

    return call


def _own_copy(function: Any, home: dict[str, Any]) -> Any:
    code = function.__code__.replace(co_name=f"compiled_model_{next(_numbers)}")
    return types.FunctionType(code, home, closure=function.__closure__)


def _home(model: Any) -> dict[str, Any]:
    """Dynamo reads any globals but its frame's through an import, which a script that was run by path would fail."""
    function = inspect.unwrap(model.forward if isinstance(model, torch.nn.Module) else model)
    home = getattr(function, "__globals__", {})
    importable = getattr(sys.modules.get(home.get("__name__", "")), "__dict__", None) is home
    return {"__name__": __name__, "__builtins__": builtins} if importable or not home else home


def under_dynamo(function: Call, backend: Any, dynamic: bool | None, end: Callable[[Any], None] | None) -> Call:
    """`end` is called with the guards of each frame that has been compiled, before it runs."""
    if end is None:
        return torch.compile(function, backend=backend, dynamic=dynamic)
    return torch._dynamo.optimize(backend, dynamic=dynamic, guard_export_fn=end)(function)


class Capture:
    """One attempt of Dynamo's at the frame."""

    def __init__(self, context: Any, no_reuse: str | None) -> None:
        tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output, self._code = tx.output, tx.f_code
        self._globals = tx.f_globals
        self._has_modes = bool(self._output.torch_function_mode_stack)
        self.reuse = Reuse(tx, no_reuse)

    def close(self) -> None:
        """Let go of the model and its inputs. Dynamo's own objects, which hold our hooks, may outlive the capture."""
        self.reuse.values.clear()
        vars(self.reuse).clear()
        vars(self).clear()

    def classes(self) -> set[type]:
        """Return the classes that were read, and those of the objects that were."""
        values = map(self.reuse.reads.value, self.reuse.reads.evaluable())
        return {value if isinstance(value, type) else type(value) for value in values}

    def is_being_compiled(self) -> bool:
        return (
            TracingContext.try_get() is not None
            and TracingContext.get().guards_context.dynamo_guards is self._output.guards
        )

    def is_whole(self, frame_guards: Any) -> bool:
        """Whether the frame that has these guards is this one, captured with no graph break."""
        return frame_guards is self._output.guards and not self._output.compile_subgraph_reason.graph_break

    def note_traced(self) -> None:
        """Once the graph is whole, and before Dynamo builds its guards and drops its notes."""
        self._class_attributes = list(getattr(self._output, "mro_source_cache", ()))
        self._guard_hooks()

    def _guard_hooks(self) -> None:
        """Has a hook that is added later lead to a new capture."""
        for guard in [
            each for each in self._output.guards if expressions.holds_hooks(each) and "forward" in each.name[-20:]
        ]:
            if isinstance(self.reuse.values.value(guard.originating_source), dict):
                length = Guard(guard.originating_source, GuardBuilder.SEQUENCE_LENGTH, stack=guard.stack)
                self._output.guards.add(length, collect_debug_stack=False)

    def traced_code(self) -> list[types.CodeType]:
        return [each for each in self._output.tracing_context.traced_code if each is not self._code]

    def frame(self, describe: Describe) -> Frame:
        """Once the guards are built. Raises `NotPortable` or `UnknownGuard`."""
        output = self._output
        code = convert_frame.output_codes.seen[-1]()
        if code is None or orig_code_map.get(code) is not self._code:
            raise NotPortable("Dynamo wrote no code for the call")
        if self._has_modes or output.aotautograd_guards:
            raise NotPortable("a torch function mode is on, or inputs that share storage are written")
        if self.reuse.assumed.count:
            raise NotPortable("the result of a function is assumed to be constant")
        if any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in dis.get_instructions(code)):
            raise NotPortable("the model assigns to a global")
        reuse = self.reuse
        read = reuse.reads.evaluable()
        more = [
            *unguarded.looks(read, reuse.values, reuse.missing_keys),
            *unguarded.module_members(read, reuse.values),
            *unguarded.library_constants(read, reuse.values),
            *unguarded.shared_class_attributes(self._class_attributes, read, reuse.values),
        ]
        facts = SerializedGuards.of(output, reuse.values, more, describe, _OUR_LOCALS)
        texts = " ".join([template for _, template in facts.steps] + facts.tests)
        used = [name for name in output.installed_globals if name in code.co_names or f"G['{name}']" in texts]
        (graph,) = [name for name in used if name.startswith("__compiled_fn")]
        table = output.name_of_builtins_dict_key_in_fglobals
        held = {name: self._globals[name] for name in used if name not in (graph, table)}
        if not all(map(_is_portable, held.values())):
            raise NotPortable("the captured code holds an object of this process")
        return Frame(code, graph, table, dict(output.import_sources), held, facts)


def _is_portable(value: Any) -> bool:
    """A named tuple's constructor has globals of its own, which hold nothing but `tuple.__new__`."""
    is_scope = isinstance(value, dict) and str(value.get("__name__")).startswith("namedtuple_")
    return is_scope or isinstance(value, (type, types.ModuleType))


@dataclass(frozen=True)
class Frame:
    """The code that Dynamo wrote in the frame's place, the names that it added to the globals, and its guards."""

    code: types.CodeType
    graph_name: str
    builtins_name: str
    imports: Mapping[str, str]
    held: Mapping[str, Any]
    facts: SerializedGuards

    def check(self, function: Any, frame_locals: Mapping[str, Any], describe: Describe) -> Check:
        """For the frame function of this process. Raises `Mismatch`."""
        return self.facts.bind(frame_locals, self._globals(function), describe)

    def function(self, function: Any, graph: Callable[..., Sequence[Any]]) -> Call:
        scope = self._globals(function)
        scope[self.graph_name] = graph
        return types.FunctionType(self.code, scope, closure=function.__closure__)

    def _globals(self, function: Any) -> _Globals:
        scope = _Globals(self.held, __builtins__=builtins, **{self.builtins_name: vars(builtins)})
        scope.imports, scope.home = self.imports, function.__globals__
        return scope


class _Globals(dict[str, Any]):
    imports: Mapping[str, str]
    home: Mapping[str, Any]

    def __missing__(self, name: str) -> Any:
        if name not in self.imports:
            return self.home[name]
        module = self[name] = importlib.import_module(self.imports[name])
        return module
