"""A digest of what a function's own code does, wherever it was loaded from."""

from __future__ import annotations

import hashlib
import types
import weakref
from typing import Any

_digests: dict[int, tuple[str, weakref.ref[types.CodeType]]] = {}


def code_digest(function: Any) -> str:
    """Return a digest of a function's own code, or of a code object. Any other callable gives the name of its type."""
    code = getattr(function, "__code__", function)
    return _digest(code) if isinstance(code, types.CodeType) else type(function).__qualname__


def nested_codes(code: types.CodeType) -> list[types.CodeType]:
    """Return the code, and that of each function defined in it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code, *(nested for child in inner for nested in nested_codes(child))]


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that the code, or a function defined in it, names."""
    return list(dict.fromkeys(name for nested in nested_codes(code) for name in nested.co_names))


def _digest(code: types.CodeType) -> str:
    """Look the digest up by identity, as hashing a code object takes about as long."""
    if (known := _digests.get(key := id(code))) is None:
        known = _digests[key] = _new_digest(code), weakref.ref(code, lambda _, pop=_digests.pop: pop(key, None))  # type: ignore[misc]
    return known[0]


def _new_digest(code: types.CodeType) -> str:
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    facts = code.co_code, getattr(code, "co_exceptiontable", b""), names, shape, list(map(_constant, code.co_consts))
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def _constant(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return _digest(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
