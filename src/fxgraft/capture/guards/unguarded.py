"""What Dynamo relies on with no guard, and may yet differ in another process or another layer."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.source import ConstantSource, is_from_skip_guard_source
from torch._dynamo.variables import UserFunctionVariable
from torch._guards import Source

from fxgraft.capture import sources
from fxgraft.capture.guards import expressions
from fxgraft.capture.guards.assumed import SeenCall
from fxgraft.capture.guards.expressions import GuardExpr, SourcedExpr

_ATTRIBUTES = GuardExpr("sorted({0}.__dict__)", "==")
_MEMBERS = GuardExpr("(*sorted({0}.__dict__), *{0}._modules, *{0}._parameters, *{0}._buffers)", "once")
_MODULE_TABLES = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called", "._parameters", "._buffers")
_KNOWN_BY_IDENTITY = (type, types.MethodDescriptorType, types.WrapperDescriptorType, torch._ops._OpNamespace)
_LOOKS_UP = "getitem_const_raise_exception_if_absent"
_KEEP_NOTES = ("torch", "fxgraft", "builtins", "collections")
"""Their objects gain attributes as they are used."""


class Unguarded:
    """Notes, as one capture is traced, what Dynamo relies on and keeps no record of."""

    def __init__(self, output: Any, values: sources.Evaluator) -> None:
        self.inlined: dict[types.FunctionType, bool] = {}
        """For each traced function, whether its closure is unguarded, as it is when it has no source."""
        self.assumed = 0
        """How often a function under `assume_constant_result` was called, whose result may depend on the layer."""
        self.assumed_calls: list[SeenCall] = []
        self._missing_keys: dict[GuardExpr, None] = {}
        """Tests for the keys that the traced code has looked up in vain, as `os.environ.get` does."""
        self._values, register = values, output.register_attr_or_module

        def registering(*args: Any, **options: Any) -> Any:
            variable = register(*args, **options)
            if isinstance(options.get("source"), ConstantSource):
                self.assumed_calls.append(SeenCall.of(variable, depth=1))
                self.assumed += not self.assumed_calls[-1].is_same_everywhere
            return variable

        output.register_attr_or_module = registering

    def watch(self, tx: Any) -> None:
        """Watch one frame that is inlined."""
        tx._attach_traceback_to_exception = functools.partial(self._raised, tx)
        variable = getattr(tx, "funcvar", None)
        variable = getattr(variable, "im_func", variable)  # From torch 2.16 on, a method is no function.
        if isinstance(variable, UserFunctionVariable) and isinstance(variable.fn, types.FunctionType):
            self.inlined[variable.fn] = self.inlined.get(variable.fn) or not variable.get_source()

    def _raised(self, tx: Any, error: Any) -> None:
        if getattr(error, "exc_type", None) is KeyError:
            raiser = sys._getframe(2)  # Torch 2.11 puts a message into the error, and not the key.
            keys = [raiser.f_locals["arg"]] if raiser.f_code.co_name == _LOOKS_UP else error.args
            known = len(keys) == 1 and keys[0].is_python_constant()
            self._missing_keys[expressions.contains(keys[0].as_python_constant()) if known else expressions.KEYS] = None
        type(tx)._attach_traceback_to_exception(tx, error)

    def across_layers(self, read: Iterable[Source]) -> Iterator[SourcedExpr]:
        """Yield guards on each object's attribute names, on missing keys, and on classes and methods of tensors."""
        for source in read:
            value = self._values.value(source)
            if isinstance(value, dict) and not source.name.endswith(_MODULE_TABLES):
                yield from ((source, expr) for expr in self._missing_keys)
            if _may_gain_attributes(value):
                yield source, _ATTRIBUTES
            if isinstance(value, _KNOWN_BY_IDENTITY):
                yield source, expressions.ITSELF

    def across_processes(self, read: Sequence[Source], looked_up: Iterable[tuple[int, str]]) -> Iterator[SourcedExpr]:
        """Yield those guards, and the ones that layer reuse can do without, as it compares the whole state."""
        yield from self.across_layers(read)
        ways: dict[type, tuple[Source, str]] = {}
        for source in read:
            value = self._values.value(source)
            kind, expression = (value, "{0}") if isinstance(value, type) else (type(value), "type({0})")
            ways.setdefault(kind, (source, expression))
            if isinstance(value, torch.nn.Module):  # An attribute may have been looked for by `try` or in `__dict__`.
                yield source, _MEMBERS
            elif type(value) in (str, bytes, int, float, bool, type(None)) and is_from_skip_guard_source(source):
                yield source, expressions.EQUAL  # Python's own functions read such values, as `os.getenv` does.
        yield from _shared_class_attributes(looked_up, ways)


def _shared_class_attributes(
    looked_up: Iterable[tuple[int, str]], ways: Mapping[type, tuple[Source, str]]
) -> Iterator[SourcedExpr]:
    """Yield guards on an object that two classes hold under one name, as `size = 2`. Dynamo guards only the first."""
    for identity, name in looked_up:
        owners = {kind: next((base for base in kind.__mro__ if name in vars(base)), None) for kind in ways}
        holders = {owner: kind for kind, owner in owners.items() if owner and id(vars(owner)[name]) == identity}
        for owner, kind in holders.items() if len(holders) > 1 else ():
            if not hasattr(type(vars(owner)[name]), "__get__"):  # A class's description covers its methods.
                yield ways[kind][0], GuardExpr(f"{ways[kind][1]}.{name}", "is")


def _may_gain_attributes(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, torch.nn.Module):
        return kind.__getattr__ is not torch.nn.Module.__getattr__
    plain = kind.__dictoffset__ != 0 and not isinstance(value, (type, types.ModuleType, torch.Tensor))
    return plain and kind.__module__.partition(".")[0] not in _KEEP_NOTES
