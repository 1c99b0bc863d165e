"""The objects that a program can reach, and so may change."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxgraft.cache.code_digest import names_in
from fxgraft.testing.values.nested import PLAIN

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_INSTALLED += (str(Path(__file__).parents[2]) + os.sep,)
_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "fxgraft", "sympy", "numpy", "pytest", "_pytest", "pluggy"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Globals:
    """The variables of a module that one function may name, given all that it names."""

    def __init__(self, scope: dict[str, Any], named: Sequence[str], above: tuple[int, ...] = ()) -> None:
        self.scope, self.names = scope, [name for name in named if name in scope]
        self._named, self._above = named, (*above, id(scope))

    def values(self) -> Iterator[tuple[str, Any]]:
        for name in self.names:
            value = self.scope[name]
            if not isinstance(value, ModuleType):
                yield name, value
            elif _is_users_module(value) and id(vars(value)) not in self._above:
                yield name, Globals(vars(value), self._named, self._above)


def reach(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each object under `roots` with its shortest path. Plain values come once for each path."""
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
    """Whether an object's attributes are the program's state, rather than a library's."""
    if isinstance(value, (nn.Module, torch.optim.Optimizer, SimpleNamespace, Namespace, UserDict, UserList, ChainMap)):
        return True
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, nn.Parameter) and any(name[0] != "_" for name in vars(value))
    is_data = not isinstance(value, type) and not _is_librarys(type(value))
    return is_data and isinstance(getattr(value, "__dict__", None), dict)


def slots_of(value: Any) -> dict[str, Any]:
    """The descriptors of the attributes that an object of the user's keeps in `__slots__`."""
    own = [each for each in type(value).__mro__ if "__slots__" in vars(each) and not _is_librarys(each)]
    return {name: each for kind in own for name, each in vars(kind).items() if isinstance(each, MemberDescriptorType)}


def _inside(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        is_table = path.endswith(_MODULE_TABLES)
        for index, (key, each) in enumerate(value.items()):
            name = repr(key) if isinstance(key, PLAIN) else f"#{index}"
            yield f"{path.rpartition('.')[0]}.{key}" if is_table else f"{path}[{name}]", each
    elif isinstance(value, (list, tuple, deque)):
        yield from ((f"{path}[{index}]", each) for index, each in enumerate(value))
    elif isinstance(value, torch.Tensor):
        if value.is_leaf and value.grad is not None:
            yield f"{path}.grad", value.grad
    else:
        yield from _behind_code(path, value)
    yield from ((f"{path}.{name}", getattr(value, name, None)) for name in slots_of(value))
    if has_own_attributes(value):
        yield from ((f"{path}.{name}", each) for name, each in vars(value).items())
        yield f"type({path})", type(value)


def _behind_code(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, MethodType):
        yield from (("self", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, FunctionType):
        if is_users(value.__code__.co_filename):
            scope = Globals(value.__globals__, names_in(value.__code__))
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((f"{path}.__defaults__", value.__defaults__), (f"{path}.__globals__", scope))
        elif hasattr(value, "__wrapped__"):
            yield path, value.__wrapped__
    elif isinstance(value, CellType) and value != CellType():
        yield path, value.cell_contents
    elif isinstance(value, Globals):
        yield from value.values()
    elif isinstance(value, type) and _is_users_class(value):
        members = {name: each for name, each in vars(value).items() if name == "__call__" or name[:2] != "__"}
        yield from ((f"{value.__name__}.{name}", each) for name, each in members.items())
        yield from ((base.__name__, base) for base in value.__bases__)


def _is_librarys(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _NOT_THE_USERS


def _is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "") and not _is_librarys(kind)


def _is_users_module(module: ModuleType) -> bool:
    return is_users(vars(module).get("__file__") or "") and module.__name__.partition(".")[0] not in _NOT_THE_USERS


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and not an installed library's."""
    return not file.startswith(_INSTALLED)
