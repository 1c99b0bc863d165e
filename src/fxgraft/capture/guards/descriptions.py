"""Text that stands, in any process, for an object that a capture is guarded on.

Dynamo guards all that it reads through the object, so a description need not follow globals or closures. It must
cover what Dynamo takes to be fixed for the life of a process: the code of a function, the methods of a class, and which
names a class or a module has. `closure_digest.py` covers the values that Dynamo reads with no guard.
"""

from __future__ import annotations

import abc
import builtins
import contextvars
import enum
import functools
import hashlib
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from fxgraft._torch import custom_ops, operators
from fxgraft._torch.operators import OpOverload, OpOverloadPacket
from fxgraft.cache import objects
from fxgraft.cache.code_digest import code_digest, nested_codes
from fxgraft.cache.fingerprint import BUILT_IN_FUNCTIONS, key_of
from fxgraft.cache.libraries import installed, is_library_file, is_versioned
from fxgraft.capture import global_state, sources

_ADDED_BY_PYTHON = {"__annotations__", "__slotnames__", "__warningregistry__", "__signature__"}
_ADDED_BY_DYNAMO = re.compile(r"__.*(?<!__)|.*_\d{7,}_c\d+")
"""The second kind has an object's address and the number of a compile."""
_NO_INSTANCE = (type(None), type, types.ModuleType)
_PATCHED_BY_DYNAMO = ("__init__", "__setstate__")


class Descriptions:
    """Describes objects, and raises `Unkeyable` for one that it cannot describe."""

    def __init__(self) -> None:
        self._members_of: dict[type, str] = {}
        self._homes: dict[int, str] = {}
        self._codes: list[types.CodeType] = []
        self.functions: dict[types.FunctionType, None] = {}
        self.classes: set[type] = set()
        """The functions and classes described so far."""

    def __call__(self, value: Any) -> str:
        kind = type(value)
        if kind in objects.CONSTANTS:
            return repr(value)
        if kind in (tuple, list):
            return f"{kind.__name__}({', '.join(map(self, value))})"
        if kind in (set, frozenset):
            return f"set({', '.join(sorted(map(self, value)))})"
        if isinstance(value, type):
            self.classes.add(value)
            return " ".join(f"{base.__module__}.{base.__qualname__} {self._members(base)}" for base in value.__mro__)
        if isinstance(value, enum.Enum):
            return f"{self(kind)} {value.name} {self(value.value)}"
        if kind is types.CodeType:
            self._codes.append(value)
            return code_digest(value)
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, custom_ops.NAMESPACES[1]):
            names = () if value.name == "aten" else operators.all_op_names()
            return f"ops {value.name} {sorted(name for name in names if name.startswith(f'{value.name}::'))}"
        if isinstance(value, types.ModuleType):
            return f"module {value.__name__} {[] if is_versioned(value.__name__) else _names(value)}"
        if kind in BUILT_IN_FUNCTIONS and isinstance(getattr(value, "__self__", None), _NO_INSTANCE):
            return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
        if hasattr(kind, "cache_info"):
            return self(value.__wrapped__)
        if isinstance(value, (OpOverload, OpOverloadPacket)):
            return str(value)
        if sources.is_process_group(value):
            return f"group {sources.group_facts(value)}"
        if kind is contextvars.ContextVar:
            return f"{value.name} {'unset' if type(value.get(None)) is object else self(value.get(None))}"
        if "__entries" in vars(kind):  # An enum of pybind11's, such as `ReduceOp.SUM`.
            return repr(value)
        if objects.is_plain(kind):
            constants = {label: part for label, part in objects.parts(value).items() if type(part) in objects.CONSTANTS}
            return f"{self(kind)} {constants}"
        return key_of(value)

    def uncovered(self, codes: Iterable[types.CodeType]) -> list[types.CodeType]:
        """Return the traced `codes` that are neither torch's nor Python's, nor part of anything described so far."""
        covered = {id(inner) for code in self._codes for inner in nested_codes(code)}
        return [code for code in codes if id(code) not in covered and not is_library_file(code.co_filename)]

    def _function(self, function: Any) -> str:
        self.functions[function] = None
        # Dynamo calls `find_spec` as it traces. Torch's pooling functions differ only in their names.
        more = installed() if str(function.__module__).startswith("importlib") else function.__name__
        code, marks = self(function.__code__), global_state.marks(function)
        return f"{self.home(function.__globals__)} {code} {_names(function)} {marks} {more}"

    def home(self, scope: dict[str, Any]) -> str:
        """Return a module's name and the builtins that it shadows, as Dynamo takes a builtin to stay one."""
        if id(scope) not in self._homes:
            shadowed = sorted(name for name in scope.keys() & vars(builtins) if not name.startswith("_"))
            self._homes[id(scope)] = f"{scope.get('__name__')} {shadowed}"
        return self._homes[id(scope)]

    def _members(self, kind: type) -> str:
        if kind not in self._members_of:
            torch_own = str(kind.__module__).partition(".")[0] == "torch"
            found = [
                (name, self._function(function))
                for name, member in vars(kind).items()
                if not (torch_own and name in _PATCHED_BY_DYNAMO)
                for function in _functions_of(member)
            ]
            found += [] if is_versioned(kind.__module__) else [(name, "") for name in _names(kind)]
            if isinstance(kind, abc.ABCMeta) and not is_versioned(kind.__module__):
                found += [(repr(ref()), "registered") for ref in abc._get_dump(kind)[0]]  # type: ignore[attr-defined]
            if isinstance(kind, enum.EnumMeta):  # Torch 2.11 puts no guard on a member's value.
                found += [(name, repr(member.value)) for name, member in kind.__members__.items()]  # type: ignore[var-annotated]
            self._members_of[kind] = hashlib.blake2b(repr(sorted(found)).encode(), digest_size=8).hexdigest()
        return self._members_of[kind]


def _names(owner: Any) -> list[str]:
    """Return an object's attribute names, less the globals that Dynamo adds to a module, such as `__compiled_fn_1`."""
    names = vars(owner).keys() - _ADDED_BY_PYTHON
    return sorted(name for name in names if not _ADDED_BY_DYNAMO.fullmatch(name))


def _functions_of(member: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    """Yield the function behind a member of a class, and those that it wraps."""
    inner: Iterable[Any] = ()
    if type(member) is types.FunctionType:
        yield member
        inner = [vars(member).get("__wrapped__")]
    elif isinstance(member, objects.WRAPPERS):
        inner = objects.parts(member).values()
    elif isinstance(member, (functools.partialmethod, functools.partial)):
        inner = [member.func]
    for wrapped in inner if depth < 16 else ():
        yield from _functions_of(wrapped, depth + 1)
