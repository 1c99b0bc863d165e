"""Which code a version stands for, and what a user's function can reach through such code that no version covers."""

from __future__ import annotations

import functools
import inspect
import io
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from fxgraft._torch import custom_ops

_PACKAGES = ("torch", "fxgraft", "numpy", "sympy", "typing_extensions")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PYTHONS_FOLDERS = os.path.dirname(os.__file__) + os.sep, "<frozen "

_READS_OUTSIDE = frozenset(
    {"environ", "getenv", "eval", "exec", "globals", "__import__", "import_module"}
    | {"open", "read_text", "read_bytes", "load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap"}
    | {"exists", "is_file", "is_dir", "stat", "glob", "rglob", "iterdir"}
)
_OUTSIDE_MODULES = frozenset(
    {"os", "posix", "nt", "posixpath", "ntpath", "genericpath", "glob", "shutil", "linecache", "fileinput"}
    | {"argparse", "configparser", "sqlite3", "shelve", "importlib", "pkgutil", "platform", "getpass"}
    | {"ctypes", "subprocess", "socket", "urllib", "http"}
)
_ABSENT = object()


def is_versioned(module: str | None) -> bool:
    """Return whether a module is Python's own or a library's that keys name by version, unlike a user's `trace.py`."""
    top = (module or "").partition(".")[0]
    if top not in sys.stdlib_module_names:
        return top in _PACKAGES
    file = getattr(sys.modules.get(top), "__file__", None)
    return file is None or is_pythons_own(file)


def is_library_function(function: types.FunctionType) -> bool:
    """Return whether a function was written in a versioned module, whatever `functools.wraps` has named it."""
    return is_versioned(_home(function))


def is_library_file(file: str) -> bool:
    """Return whether a file is Python's or torch's, whose versions are in every key."""
    return file.startswith(_TORCH_FOLDER) or is_pythons_own(file)


def is_pythons_own(file: str) -> bool:
    return file.startswith(_PYTHONS_FOLDERS) and "-packages" not in file


def installed() -> list[str]:
    """Return the modules that could be imported, and the releases that are installed."""
    names = [name for folder in sys.path if os.path.isdir(folder or ".") for name in os.listdir(folder or ".")]
    return sorted(name for name in names if "." not in name or name.endswith((".py", ".so", ".pyd", "-info")))


def patches() -> dict[str, Any]:
    """Return what others have put into torch, and its plain settings. Dynamo takes both for torch's own."""
    owners = torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft
    return {
        f"{owner.__name__}.{name}": value
        for owner in owners
        for name, value in list(vars(owner).items())
        if (callable(value) and not _is_at_home(name, value))
        or (type(value) in (bool, int, float, str) and not name.startswith("_"))
    }


def _is_at_home(name: str, function: Any) -> bool:
    """Return whether a callable is a library's own, and not a wrapper or another function under this name."""
    if type(function) is types.BuiltinFunctionType and function.__module__ == "torch" and function.__name__ == name:
        return True
    if not is_versioned(_home(function)) or isinstance(function, (functools.partial, functools.partialmethod)):
        return False
    is_function = inspect.isfunction(function) or inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    return not is_function or name.startswith("_") or getattr(function, "__name__", name).endswith(name)


def way_outside(names: Collection[str], reached: Iterable[Any]) -> str | None:
    """Return a name, or the module of a `reached` object, by which code may read files or the environment."""
    library = [value for value in reached if is_versioned(_home(value))]
    used = {*names, *(str(getattr(value, "__name__", "")) for value in library)}
    found = (used & _READS_OUTSIDE) | ({_home(value).partition(".")[0] for value in library} & _OUTSIDE_MODULES)
    return min(found & _READS_OUTSIDE or found, default=None)


def attributes(reached: Iterable[Any], names: Iterable[str]) -> Iterator[Any]:
    """Yield what code with these `names` may read from versioned modules, such as `sys.argv` or a patched function."""
    modules = list(dict.fromkeys(filter(_is_library_module, reached)))
    for module in modules:
        for name in names:
            if name.startswith("__") or inspect.getattr_static(module, name, _ABSENT) is _ABSENT:
                continue
            value = getattr(module, name)
            if _is_library_module(value):
                modules += [] if value in modules else [value]
            elif value is torch.get_num_threads:
                yield name, value()
            elif callable(value) and not isinstance(value, functools.partial) and is_versioned(_home(value)):
                yield name, str(getattr(value, "__name__", ""))
            elif not isinstance(value, (io.IOBase, *custom_ops.NAMESPACES)):
                yield name, value


def _is_library_module(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType) and not isinstance(value, custom_ops.NAMESPACES)
    return is_module and is_versioned(value.__name__)


def _home(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or type(value).__module__)
