"""The defaults and closures of traced functions, where Dynamo has built them into a graph with no guard."""

from __future__ import annotations

import functools
import hashlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxgraft.cache.code_digest import code_digest
from fxgraft.cache.fingerprint import Unkeyable, is_filled, keeps_state_in_python, key_of, own_members
from fxgraft.cache.libraries import is_versioned
from fxgraft.capture.guards.descriptions import Descriptions, functions_of


def to_store(traced: Mapping[types.FunctionType, bool], describe: Descriptions) -> tuple[dict[str, bool], str]:
    """What `digest` takes, and what it gives now. `traced` tells of each function whether its closure is unguarded."""
    traced = {each: closure for each, closure in traced.items() if _held_by(each, closure)}
    wanted: dict[str, bool] = {}
    for function, closure in traced.items():
        wanted[_name(function)] = wanted.get(_name(function)) or closure
    reader = _Reader(describe)
    found = reader.digest(wanted)
    for function in traced.keys() - reader.functions:
        raise Unkeyable(f"a change to the defaults or the closure of {function.__qualname__} could not be seen")
    return wanted, found


def digest(wanted: Mapping[str, bool], describe: Descriptions) -> str:
    """Of the `wanted` functions, among those that the guards have led `describe` to."""
    return _Reader(describe).digest(wanted)


class _Reader:
    """Follows values to their ends, but not the globals of a function, which Dynamo always guards."""

    def __init__(self, describe: Descriptions) -> None:
        self._described, self._describe = list(describe.functions), describe
        self._seen: dict[int, tuple[int, Any]] = {}
        self.functions: set[types.FunctionType] = set()

    def digest(self, wanted: Mapping[str, bool]) -> str:
        qualified = {name.rpartition(" ")[0] for name in wanted}
        named = [(_name(each), each) for each in self._described if each.__qualname__ in qualified]
        found = [(name, each) for name, each in named if name in wanted]
        self.functions.update(each for _, each in found)
        texts = [self._text([name, *_held_by(each, wanted[name])]) for name, each in found]
        return hashlib.sha256(repr(texts).encode()).hexdigest()

    def _text(self, value: Any) -> str:
        if id(value) in self._seen:
            return f"again {self._seen[id(value)][0]}"
        parts = self._parts(value)
        if parts is None:
            return self._describe(value)
        if not isinstance(value, tuple):
            self._seen[id(value)] = len(self._seen), value
        return f"{type(value).__qualname__}({', '.join(map(self._text, parts))})"

    def _parts(self, value: Any) -> Iterator[Any] | None:
        """None if a description says all."""
        kind = type(value)
        if kind in (tuple, list, dict):
            return iter(value.items() if kind is dict else value)
        if kind is types.FunctionType:
            self.functions.add(value)
            return iter([self._describe(value), *_held_by(value, closure=True), vars(value)])
        if isinstance(value, type) and not is_versioned(value.__module__):
            members = [(name, list(functions_of(each)) or each) for name, each in own_members(value).items()]
            return iter([value.__qualname__, value.__bases__, members])
        if kind is functools.partial:
            return iter([value.func, value.args, value.keywords])
        if kind is types.MethodType:
            return iter([value.__func__, value.__self__])
        if isinstance(value, (type, types.ModuleType)) or is_versioned(kind.__module__):
            return iter([key_of(value)]) if isinstance(value, (torch.nn.Module, types.SimpleNamespace)) else None
        has_dict = keeps_state_in_python(kind) and not any("__slots__" in vars(base) for base in kind.__mro__)
        return iter([kind, vars(value)] if has_dict else [key_of(value)])


def _held_by(function: types.FunctionType, closure: bool) -> list[Any]:
    """Less a method's `__class__`, which it was found in, and the defaults of a library's function."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True) if closure else ()
    held = [cell.cell_contents for name, cell in cells if name != "__class__" and is_filled(cell)]
    if is_versioned(function.__globals__.get("__name__")):
        return held
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items(), *held]


def _name(function: types.FunctionType) -> str:
    return f"{function.__qualname__} {code_digest(function)}"
