"""The objects that a program can reach, and so may change."""

from __future__ import annotations

import functools
import sys
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxgraft.cache.code_digest import names_in
from fxgraft.cache.libraries import is_versioned
from fxgraft.cache.objects import closure, parts, slots
from fxgraft.cache.source_files import is_installed
from fxgraft.testing.values.nested import PLAIN

_TEST_RUNNER = ("pytest", "_pytest", "pluggy")


class Globals:
    """These are the variables of a module that one function may name, given all that it names."""

    def __init__(self, scope: dict[str, Any], named: Sequence[str], above: tuple[int, ...] = ()) -> None:
        self.scope, self.names = scope, [name for name in named if name in scope]
        self._named, self._above = named, (*above, id(scope))

    def values(self) -> Iterator[tuple[str, Any]]:
        for name in self.names:
            value = self.scope[name]
            if not isinstance(value, ModuleType):
                yield name, value
            elif _is_users(value.__name__, value) and id(vars(value)) not in self._above:
                yield name, Globals(vars(value), self._named, self._above)


def reach(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object under `roots` with its shortest path. Plain values come once for each path."""
    seen: dict[int, Any] = {}
    queue = deque(roots.items())
    while queue:
        path, value = queue.popleft()
        if isinstance(value, PLAIN):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            queue.extend(_inside(path, value))


def has_own_attributes(value: Any) -> bool:
    """Return whether an object's attributes are the program's state, rather than a library's."""
    if isinstance(value, (nn.Module, torch.optim.Optimizer, SimpleNamespace, Namespace, UserDict, UserList, ChainMap)):
        return True
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, nn.Parameter) and any(name[0] != "_" for name in vars(value))
    is_data = not isinstance(value, type) and not _is_librarys(type(value).__module__)
    return is_data and isinstance(getattr(value, "__dict__", None), dict)


def slots_of(value: Any) -> dict[str, Any]:
    """Return the descriptors of the attributes that an object of the user's keeps in `__slots__`."""
    return {} if _is_librarys(type(value).__module__) else slots(type(value))


def _inside(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Globals):
        yield from value.values()
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), (path, value.__func__))
    elif isinstance(value, FunctionType):
        if not is_installed(value.__code__.co_filename):
            yield from closure(value).items()
            yield f"{path}.__defaults__", value.__defaults__
            yield f"{path}.__globals__", Globals(value.__globals__, names_in(value.__code__))
        elif hasattr(value, "__wrapped__"):
            yield path, value.__wrapped__
    elif isinstance(value, type):
        if _is_users(value.__module__, sys.modules.get(value.__module__)):
            members = {name: member for name, member in vars(value).items() if name == "__call__" or name[:2] != "__"}
            yield from ((f"{value.__name__}.{name}", member) for name, member in members.items())
            yield from ((base.__name__, base) for base in value.__bases__)
    else:
        if isinstance(value, nn.Module):  # First, so that its members go by their usual names.
            named = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False), *value.named_children()
            yield from ((f"{path}.{name}", member) for name, member in named)
        elif isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            yield f"{path}.grad", value.grad
        is_own = has_own_attributes(value)
        if is_own or isinstance(value, (dict, list, tuple, deque, functools.partial)) or slots_of(value):
            yield from ((path + label, part) for label, part in parts(value).items())
        if is_own:
            yield f"type({path})", type(value)


def _is_librarys(module_name: str) -> bool:
    return is_versioned(str(module_name)) or str(module_name).partition(".")[0] in _TEST_RUNNER


def _is_users(name: str, module: ModuleType | None) -> bool:
    return not _is_librarys(name) and not is_installed(getattr(module, "__dict__", {}).get("__file__") or "")
