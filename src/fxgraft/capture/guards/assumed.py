"""Calls whose results Dynamo has taken for constants, under `assume_constant_result`. A warm start makes them again."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._guards import Source
from torch.utils._pytree import tree_map

from fxgraft.cache import objects
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.library_digest import library_key
from fxgraft.capture import sources
from fxgraft.capture.guards.serialized import Mismatch
from fxgraft.capture.reads import Reads


@dataclass(frozen=True)
class SeenCall:
    """Holds a call that Dynamo has just made. The result is the graph's constant `target`, if it is a tensor."""

    function: Any
    source: Source | None
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    result: Any
    target: str | None

    @property
    def is_same_everywhere(self) -> bool:
        """Return whether it is a global function, such as `is_available`, that took and gave only constants."""
        is_global = self.source is not None and hasattr(sources.root(self.source), "global_name")
        args, kwargs = self.arguments
        return is_global and all(type(value) in objects.CONSTANTS for value in (*args, *kwargs.values(), self.result))

    @staticmethod
    def of(variable: Any, depth: int) -> SeenCall:
        """Read the call off the frame, `depth` frames up, in which Dynamo has made it."""
        caller = sys._getframe(depth + 1)
        given, called = caller.f_locals, caller.f_back and caller.f_back.f_locals.get("self")
        target = str(variable.as_proxy().node.target) if hasattr(variable, "proxy") else None
        arguments = given.get("args", ()), given.get("kwargs", {})
        return SeenCall(given.get("fn"), getattr(called, "source", None), arguments, given.get("res"), target)


@dataclass(frozen=True)
class _Read:
    """Stands for the value that an expression gives in the frame."""

    expression: str


@dataclass(frozen=True)
class AssumedCall:
    name: str
    call: Any
    """The function, `args` and `kwargs`, in which each leaf is a constant or a `_Read`."""
    result: str
    target: str | None

    @staticmethod
    def of(seen: SeenCall, reads: Reads) -> AssumedCall:
        """Return the call as data, or raise `Unkeyable`."""
        function, name = seen.function, getattr(seen.function, "__qualname__", "a function")

        def portable(value: Any) -> Any:
            if type(value) in objects.CONSTANTS or inspect.isbuiltin(value):
                return value
            if value is function and seen.source is not None and reads.value(seen.source) is value:
                return _Read(seen.source.name)
            if inspect.ismethod(value):
                return _Read(f"{portable(value.__self__).expression}.{value.__name__}")
            if ways := reads.ways_to(value):
                return _Read(next(iter(ways)))
            raise Unkeyable(f"{name} is assumed to be constant, and is given a {type(value).__name__} made in the call")

        if function is None:
            raise Unkeyable("a result is assumed to be constant, and this release of torch does not show whose")
        return AssumedCall(name, tree_map(portable, (function, *seen.arguments)), library_key(seen.result), seen.target)

    def again(self, evaluator: sources.Evaluator) -> Any:
        """Make the call in this process and return its result, or raise `Mismatch` if that is another."""

        def read(leaf: Any) -> Any:
            if not isinstance(leaf, _Read):
                return leaf
            return evaluator.apply(leaf.expression.replace("{", "{{").replace("}", "}}"), None)

        function, args, kwargs = tree_map(read, self.call)
        result = function(*args, **kwargs)
        if library_key(result) != self.result:
            raise Mismatch(f"the result of {self.name}, which is assumed to be constant, has changed", about_call=True)
        return result
