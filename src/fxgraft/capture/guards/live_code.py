"""A guard on the code that a capture traced. Dynamo takes a method to stay as it is, but a notebook reloads it."""

from __future__ import annotations

import gc
import operator
import types
from collections.abc import Iterable
from typing import Any

from torch._C._dynamo.guards import dict_version

_CODE = operator.attrgetter("__code__")


class LiveCode:
    """Holds while the traced `functions` have the same code, and `classes` have them under the same names."""

    def __init__(self, functions: Iterable[types.FunctionType], classes: Iterable[type]) -> None:
        self._functions, self._classes = list(set(functions)), set(classes)
        self._codes = list(map(_CODE, self._functions))
        traced = {*(function.__name__ for function in self._functions), "forward", "__call__"}
        # Each class on the way to a method is watched, so an override that is added later shows too.
        named = [(kind, name) for kind in self._classes for base in kind.__mro__ for name in traced & vars(base).keys()]
        places = {(base, name) for kind, name in named for base in kind.__mro__ if base is not object}
        self._members, self._names = [vars(base) for base, _ in places], [name for _, name in places]
        self._tables = gc.get_referents(*map(vars, {base for base, _ in places}))  # The dicts behind the proxies.
        self._versions = list(map(dict_version, self._tables))
        self._found = self._look_up()

    def extended(self, functions: Iterable[types.FunctionType], classes: Iterable[type]) -> LiveCode:
        """Return a guard on these too, all as they are now."""
        return LiveCode([*self._functions, *functions], [*self._classes, *classes])

    def holds(self) -> bool:
        """Return whether nothing has been replaced."""
        if (versions := list(map(dict_version, self._tables))) != self._versions:
            if not all(map(operator.is_, self._look_up(), self._found)):
                return False
            self._versions = versions
        return all(map(operator.is_, map(_CODE, self._functions), self._codes))

    def _look_up(self) -> list[Any]:
        return list(map(types.MappingProxyType.get, self._members, self._names))
