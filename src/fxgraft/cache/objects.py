"""The one walk over Python objects: what each holds, by a label that a message can show."""

from __future__ import annotations

import collections
import functools
import re
import types
from typing import Any

import torch

CONSTANTS: tuple[type, ...] = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)

_CACHED_FUNCTION = type(functools.cache(len))
_WRAPPED: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    _CACHED_FUNCTION: ("__wrapped__",),
}
WRAPPERS = tuple(_WRAPPED)
"""Decorators whose whole behaviour is that of the functions inside."""
_FIELDS = _WRAPPED | {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    re.Pattern: ("pattern", "flags"),
}
"""What Python's own types hold outside a `__dict__`."""
_SEQUENCES = (list, tuple, collections.deque)
_READABLE = {dict, collections.OrderedDict, set, frozenset, *_SEQUENCES, *_FIELDS} - {_CACHED_FUNCTION}
_IMMUTABLE_TYPE = 1 << 8


def parts(value: Any) -> dict[str, Any]:
    """Return what an object holds, under labels such as `.name` and `[0]`.

    A function holds its defaults and closure. Its code and globals, and an object's class, are left to the caller.
    """
    found: dict[str, Any] = {}
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            if type(key) in CONSTANTS:
                found[f"[{key!r}]"] = item
            else:
                found |= {f".keys()[{index}]": key, f"[#{index}]": item}
    elif isinstance(value, (*_SEQUENCES, set, frozenset)):
        items = value if isinstance(value, _SEQUENCES) else sorted(value, key=repr)
        found = {f"[{index}]": item for index, item in enumerate(items)}
    elif isinstance(value, types.FunctionType):
        found = {f".<{name}>": held for name, held in closure(value).items()}
    found |= {f".{name}": getattr(value, name, None) for name in _fields(type(value))}
    if type(value) not in (types.MethodType, *WRAPPERS) and type(value).__dictoffset__:
        found |= {f".{name}": item for name, item in vars(value).items()}
    return found


def closure(function: types.FunctionType) -> dict[str, Any]:
    """Return a function's free variables that have a value, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def is_transparent(kind: type) -> bool:
    """Return whether `parts` shows all the state of an instance, as it does not for a lock or an iterator."""
    return all(base in _READABLE or _is_python_class(base) for base in kind.__mro__)


def is_plain(kind: type) -> bool:
    """Return whether an instance is nothing but its attributes, unlike a container or a bound method."""
    return all(map(_is_python_class, kind.__mro__))


def slots(kind: type) -> dict[str, Any]:
    """Return the descriptors of the attributes that a class keeps in `__slots__`."""
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _fields(kind: type) -> tuple[str, ...]:
    return (*(name for base, names in _FIELDS.items() if issubclass(kind, base) for name in names), *slots(kind))


def _is_python_class(kind: type) -> bool:
    return kind in (object, types.SimpleNamespace) or (
        "__module__" in vars(kind)
        and not kind.__flags__ & _IMMUTABLE_TYPE
        and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
        and "pybind11" not in type(kind).__name__
    )
