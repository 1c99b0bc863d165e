"""A fingerprint for code of installed packages that runs outside Dynamo's sight, such as a tensor subclass's."""

from __future__ import annotations

import os
import threading
import types
from collections.abc import Iterable
from typing import Any

from torch.library import Library

from fxgraft._torch import custom_ops, operators
from fxgraft.cache import libraries, objects, source_files
from fxgraft.cache.code_digest import code_digest, names_in, nested_codes
from fxgraft.cache.fingerprint import Digest
from fxgraft.graph import OpSet, traits

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def library_key(value: Any) -> str:
    """Return a digest of a value and the state that it reaches, or raise `Unkeyable`."""
    return _LibraryDigest().of(value)


class _LibraryDigest(Digest):
    """Follows a package's function only to what it names. The package's hashes stand for its files and imports."""

    def parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, types.ModuleType) and _is_packages(vars(value).get("__file__")):
            return [value.__name__]
        if isinstance(value, Library):  # What it has registered counts where an op is reached.
            return [value.ns]
        if isinstance(value, _LOCKS):
            return []
        if operators.is_op(value) and (homes := _homes(value)):
            return str(value), [_globals(module) for module in homes]
        is_function = isinstance(value, types.FunctionType) and not libraries.is_library_function(value)
        if not is_function or not _is_packages(value.__globals__.get("__file__")):
            return super().parts(value)
        names = names_in(value.__code__)
        reached = [value.__globals__[name] for name in names if name in value.__globals__]
        for found in reached:
            if isinstance(found, types.ModuleType) and not libraries.is_versioned(found.__name__):
                named = [vars(found)[name] for name in names if name in vars(found)]
                reached += [new for new in named if all(new is not known for known in reached)]
        texts = [text for code in nested_codes(value.__code__) for text in code.co_consts if isinstance(text, str)]
        variables = [os.environ.get(text) for text in texts if text.isidentifier() and text.isupper()]
        return code_digest(value), objects.parts(value), reached, variables


def _homes(op: Any) -> list[types.ModuleType]:
    """Return the modules that registered an op whose kernels torch does not show, if all are installed packages'."""
    overloads = [overload for overload in OpSet(op).overloads if traits.is_custom(overload)]
    if all(custom_ops.tracing_code(overload) is not None for overload in overloads):
        return []
    files = sorted({path for overload in overloads for path in custom_ops.registering_files(overload)})
    found = [source_files.module_in(path) if _is_packages(path) else None for path in files]
    return [] if None in found else list(filter(None, found))


def _globals(module: types.ModuleType) -> dict[str, Any]:
    """Return all that a function of the module could name."""
    return {name: value for name, value in vars(module).items() if not name.startswith("__")}


def _is_packages(path: object) -> bool:
    return isinstance(path, str) and source_files.is_owned(path)
