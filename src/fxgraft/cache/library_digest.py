"""A fingerprint for code of installed packages that runs outside Dynamo's sight, such as a tensor subclass's."""

from __future__ import annotations

import os
import types
from collections.abc import Iterable
from typing import Any

from fxgraft.cache import libraries, objects, source_files
from fxgraft.cache.code_digest import code_digest, names_in, nested_codes
from fxgraft.cache.fingerprint import Digest


def library_key(value: Any) -> str:
    """Return a digest of a value and the state that it reaches, or raise `Unkeyable`."""
    return _LibraryDigest().of(value)


class _LibraryDigest(Digest):
    """Follows a package's function only to what it names. The package's hashes stand for its files and imports."""

    def parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, types.ModuleType) and _is_packages(vars(value).get("__file__")):
            return [value.__name__]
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


def _is_packages(path: object) -> bool:
    return isinstance(path, str) and source_files.is_owned(path)
