"""The defaults and closures of traced functions, where Dynamo has built them into a graph with no guard."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fxgraft.cache import libraries, objects
from fxgraft.cache.code_digest import code_digest
from fxgraft.cache.fingerprint import Digest, Unkeyable
from fxgraft.capture.guards.descriptions import Descriptions

_HOLDERS: tuple[type, ...] = (tuple, list, dict, types.SimpleNamespace, torch.nn.Module, types.MethodType)
_HOLDERS += (functools.partial, functools.partialmethod, *objects.WRAPPERS)
"""The libraries' classes whose instances are followed, as they hold the user's values."""


class ClosureDigest(Digest):
    """Takes one fingerprint that leaves out the globals of functions, which Dynamo always guards."""

    def __init__(self, describe: Descriptions) -> None:
        super().__init__()
        self._describe = describe
        self._reached: set[types.FunctionType] = set()

    def of_traced(self, traced: Mapping[types.FunctionType, bool]) -> tuple[dict[str, bool], list[tuple[str, str]]]:
        """Return what `of_named` takes, and what it gives now. `traced` tells whether each closure is unguarded."""
        traced = {function: closure for function, closure in traced.items() if _held_by(function, closure)}
        wanted: dict[str, bool] = {}
        for function, closure in traced.items():
            wanted[_name(function)] = wanted.get(_name(function)) or closure
        digest = self.of_named(wanted)
        for function in traced.keys() - self._reached:
            raise Unkeyable(f"a change to the defaults or the closure of {function.__qualname__} could not be seen")
        return wanted, digest

    def of_named(self, wanted: Mapping[str, bool]) -> list[tuple[str, str]]:
        """Return the `wanted` functions, among those described for the guards, each with the digest so far."""
        qualified = {name.rpartition(" ")[0] for name in wanted}
        named = {
            function: _name(function) for function in self._describe.functions if function.__qualname__ in qualified
        }
        found = {function: name for function, name in named.items() if name in wanted}
        self._reached.update(found)
        return [(own.__qualname__, self.of((name, _held_by(own, wanted[name])))) for own, name in found.items()]

    def parts(self, value: Any) -> Iterable[Any]:
        if type(value) is types.FunctionType:
            self._reached.add(value)
            return self._describe(value), _held_by(value, closure=True), vars(value)
        is_librarys = libraries.is_versioned((value if isinstance(value, type) else type(value)).__module__)
        if isinstance(value, types.ModuleType) or (is_librarys and not isinstance(value, _HOLDERS)):
            return [self._describe(value)]
        return super().parts(value)


def _held_by(function: types.FunctionType, closure: bool) -> list[Any]:
    """Return defaults and closure, less a library's defaults and a method's `__class__`, which it was found in."""
    held = [value for name, value in objects.closure(function).items() if closure and name != "__class__"]
    if libraries.is_library_function(function):
        return held
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items(), *held]


def _name(function: types.FunctionType) -> str:
    return f"{function.__qualname__} {code_digest(function)}"
