"""A digest of what some Python objects do: their code, and the globals, closures and state that it reaches."""

from __future__ import annotations

import dis
import enum
import hashlib
import logging
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from fxgraft._torch import custom_ops, operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload
from fxgraft.cache import libraries, objects
from fxgraft.cache.code_digest import code_digest, names_in, nested_codes
from fxgraft.cache.machine import own_version
from fxgraft.errors import headline
from fxgraft.graph import traits
from fxgraft.graph.identity import tensor_digest
from fxgraft.graph.names import OpSet

log = logging.getLogger(__name__)

_SHOWN_BY_REPR: tuple[type, ...] = (*objects.CONSTANTS, PurePath, enum.Enum, torch.Tag, torch.finfo, torch.iinfo)
_SHOWN_BY_REPR += (np.dtype, np.ufunc)
BUILT_IN_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_NOTES_IN_A_CLASS = re.compile(r"__.*|_abc.*|_[^_].*[^_]_")
"""The names under which Python, `abc` and `enum` keep their own records."""
_CODE = (types.FunctionType, classmethod, staticmethod, property)
_MOST_OBJECTS = 200_000

OWN_OPS: dict[str, Any] = {}
"""Each `fg.op` by name. It tells itself what compiled code depends on."""


class Unkeyable(Exception):
    """Something was reached whose behaviour cannot be told from the outside."""


def fingerprint(value: Any) -> str | None:
    """Return a digest that is the same in every process while the behaviour is, or None if that cannot be promised."""
    try:
        return key_of(value)
    except Unkeyable as error:
        log.info("Not cached: %s", error)
        return None


def key_of(value: Any) -> str:
    """Return the fingerprint, or raise `Unkeyable` with the reason why there is none."""
    return Digest().of([sys.version, torch.__version__, own_version(), value])


def reached(value: Any, kind: type) -> list[Any]:
    """Return the objects of one class that a value leads to, in an order that is the same wherever its key is."""
    digest = Digest()
    digest.of(value)
    return [found for _, found in digest._seen.values() if type(found) is kind]


class Digest:
    """Hashes a value, and all that it leads to. A subclass changes what that is by overriding `parts`."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}

    def of(self, value: Any) -> str:
        try:
            self._add(value)
        except RecursionError:
            raise Unkeyable("the objects that are reached lie too deep") from None
        except (RuntimeError, ValueError) as error:  # Such as a lazy module's tensor.
            raise Unkeyable(f"an object that is reached cannot be read ({headline(error)})") from error
        return self._hash.hexdigest()

    def _text(self, text: object) -> None:
        self._hash.update(f"{len(str(text))}:{text}".encode(errors="surrogatepass"))

    def _add(self, value: Any) -> None:
        self._text(type(value).__qualname__)
        if isinstance(value, HigherOrderOperator):
            self._text(value.name())
        elif isinstance(value, _SHOWN_BY_REPR) and libraries.is_versioned(type(value).__module__):
            self._text(repr(value))
        elif id(value) in self._seen:
            self._text(f"again {self._seen[id(value)][0]}")
        elif len(self._seen) > _MOST_OBJECTS:
            raise Unkeyable("too many objects are reached")
        else:
            if type(value) not in (tuple, frozenset):  # Whether equal ones are one object is up to the interpreter.
                self._seen[id(value)] = len(self._seen), value
            parts = list(self.parts(value))
            self._text(len(parts))
            for part in parts:
                self._add(part)

    def parts(self, value: Any) -> Iterable[Any]:
        """Return the objects that a value's behaviour follows from."""
        kind = type(value)
        if kind in (tuple, list):
            return value
        if isinstance(value, torch.Tensor):
            return value.dtype, tuple(value.shape), value.device, tensor_digest(value), kind, _without("_", value)
        if isinstance(value, enum.Enum):
            return kind, value.name, value.value, _without("_", value)
        if isinstance(value, _SHOWN_BY_REPR):
            base = next(base for base in _SHOWN_BY_REPR if isinstance(value, base))
            return kind, base.__repr__(value), objects.parts(value)  # type: ignore[call-arg]
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
        if operators.is_op(value):
            return map(_op_parts, sorted(OpSet(value).overloads, key=str))
        if isinstance(value, OpSet):
            return value.names, sorted(value.overloads, key=str)
        if isinstance(value, types.FunctionType):
            return _function_parts(value)
        if isinstance(value, types.ModuleType):
            by_name = libraries.is_versioned(value.__name__) or isinstance(value, custom_ops.NAMESPACES)
            return value.__name__, None if by_name else _without("__", value)
        if isinstance(value, type):
            by_name = libraries.is_versioned(value.__module__)
            return value.__qualname__, None if by_name else (value.__bases__, _own_members(value))
        if (text := _as_text(value)) is not None:
            return kind, text
        if isinstance(value, BUILT_IN_FUNCTIONS):
            return _built_in_parts(value)
        if not objects.is_transparent(kind) and not isinstance(value, (tuple, *objects.WRAPPERS)):
            raise Unkeyable(f"the state of a {kind.__qualname__} is hidden")
        state = value.fingerprint_state() if hasattr(kind, "fingerprint_state") else objects.parts(value)
        return kind, repr(list(state)), *state.values()


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    held = list(objects.closure(function).values())
    yield from (held, function.__defaults__, function.__kwdefaults__)
    if libraries.is_library_function(function):
        yield function.__module__, function.__qualname__, function.__code__.co_firstlineno
        return
    yield from (code_digest(function), vars(function))
    instructions = [step for code in nested_codes(function.__code__) for step in dis.get_instructions(code)]
    names = names_in(function.__code__)
    loaded = [step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    reached = [function.__globals__[name] for name in loaded if name in function.__globals__]
    reached += _imports(function, instructions)
    if way := libraries.way_outside(names, reached + held):
        raise Unkeyable(f"{function.__qualname__} uses {way}")
    yield from (*reached, *libraries.attributes(reached + held, names))
    # An op that the code names as `torch.ops.space.name`, or through a namespace that it holds.
    strings = {step.argval for step in instructions if isinstance(step.argval, str)}
    spaces = {value.name for value in reached + held if isinstance(value, custom_ops.NAMESPACES[1])}
    spaces |= strings & set(torch.ops) if "ops" in strings else set()
    op_names = [name for name in names if name.isidentifier() and not name.startswith("__")]
    for space in sorted(spaces.difference(traits.TORCH_NAMESPACES)):
        yield [operators.find_packet(f"{space}::{name}") for name in op_names]


def _imports(function: types.FunctionType, instructions: Sequence[dis.Instruction]) -> Iterator[Any]:
    """Yield the modules that the function imports as it runs, and what it takes from them."""
    instructions = [step for step in instructions if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(instructions):
        if step.opname == "IMPORT_NAME":
            level, names = (before.argval for before in instructions[at - 2 : at])
            try:
                module = __import__(step.argval, function.__globals__, None, names, level)
                yield from (module, *(getattr(module, name) for name in names or ()))
            except (ImportError, AttributeError, KeyError) as error:
                raise Unkeyable(f"the import of {step.argval!r} inside a function cannot be followed") from error


def _op_parts(overload: OpOverload) -> tuple[Any, ...]:
    code: list[Any] | None = []
    if (own := OWN_OPS.get(overload.name())) is not None and own.is_registered:  # Torch may make a new `overload`.
        code = own.traced_parts()
    elif traits.is_custom(overload) and (code := custom_ops.tracing_code(overload)) is None:
        raise Unkeyable(f"{overload.name()} is a composite op, or has a rule that torch does not show")
    return str(operators.schema_of(overload)), tuple(overload.tags), code


def _built_in_parts(function: Any) -> tuple[Any, ...]:
    owner = getattr(function, "__self__", None)
    home = getattr(getattr(function, "__objclass__", function), "__module__", None) or type(owner).__module__
    if not libraries.is_versioned(home):
        raise Unkeyable(f"{function!r} is compiled code")
    return function.__qualname__, None if isinstance(owner, types.ModuleType) or home.startswith("torch") else owner


def _as_text(value: Any) -> str | None:
    """Return the text that stands for a code object, a logger, an annotation or a slot, and None for other values."""
    if isinstance(value, (types.CodeType, logging.Logger)):
        return value.name if isinstance(value, logging.Logger) else code_digest(value)
    is_annotation = (
        type(value).__module__ in ("typing", "types", "inspect") and type(value) is not types.SimpleNamespace
    )
    if is_annotation or isinstance(value, types.MemberDescriptorType):
        return re.sub(r" at 0x\w+", "", repr(value))
    return None


def _without(prefix: str, value: Any) -> dict[str, Any]:
    return {name: attribute for name, attribute in vars(value).items() if not name.startswith(prefix)}


def _own_members(kind: type) -> dict[str, Any]:
    own = vars(kind).items()
    return {name: member for name, member in own if isinstance(member, _CODE) or not _NOTES_IN_A_CLASS.fullmatch(name)}
