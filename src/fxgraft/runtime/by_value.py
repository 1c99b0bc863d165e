"""Pickling passes for another process of the same program, with the lambdas and local functions that they hold."""

from __future__ import annotations

import contextlib
import importlib
import io
import pkgutil
import sys
import types
from typing import Any

from fxgraft import ops
from fxgraft.cache import objects
from fxgraft.cache.code_digest import names_in
from fxgraft.ops.prepare import Prepare
from fxgraft.runtime.pickling import CodePickler

_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__annotations__", "__qualname__", "__module__", "__dict__")


def dumps(value: Any) -> bytes:
    """Return a pickle for `pickle.loads`. A function that cannot be imported goes as its code, with what it reads."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ops.Op):
            return _op, (value.name, value.reference.__module__)
        if isinstance(value, Prepare) and not _is_importable(value):
            return Prepare, (value.function, value.fake)
        if not isinstance(value, types.FunctionType) or _is_importable(value):
            return super().reducer_override(value)
        home, read = sys.modules.get(name := str(value.__globals__.get("__name__"))), {}
        if _is_script(name) or getattr(home, "__dict__", None) is not value.__globals__:
            home, read = (
                None,
                {key: value.__globals__[key] for key in value.__globals__.keys() & names_in(value.__code__)},
            )
        state = read, objects.closure(value), {name: getattr(value, name) for name in _ATTRIBUTES}
        return _function, (value.__code__, home), state, None, None, _fill


def _is_script(module: str) -> bool:
    """Return whether a module is the script, of which a spawned worker runs only the unguarded part."""
    return module in ("__main__", "__mp_main__")


def _is_importable(value: Any) -> bool:
    with contextlib.suppress(ValueError, ImportError, AttributeError):
        found = pkgutil.resolve_name(f"{value.__module__}:{value.__qualname__}")
        return found is value and not _is_script(value.__module__)
    return False


def _op(name: str, module: str) -> ops.Op:
    if ops.lookup(name) is None and not _is_script(module):
        importlib.import_module(module)
    if (found := ops.lookup(name)) is None:
        raise LookupError(f"{name} is not registered in this process: define it at the top level of a module")
    return found


def _function(code: types.CodeType, home: types.ModuleType | None) -> types.FunctionType:
    scope = {"__name__": "__main__"} if home is None else vars(home)
    return types.FunctionType(code, scope, closure=tuple(types.CellType() for _ in code.co_freevars))


def _fill(function: types.FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    """Give a function what it holds, once it exists, as that may lead back to it."""
    read, closure, attributes = state
    function.__globals__.update(read)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]
    for name, value in attributes.items():
        setattr(function, name, value)
