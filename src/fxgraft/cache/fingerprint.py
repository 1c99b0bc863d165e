"""A digest of what some Python objects do: their code, and the globals, closures and state that it reaches."""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import logging
import re
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from fxgraft._torch import custom_ops, operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload
from fxgraft.cache import libraries
from fxgraft.cache.code_digest import code_digest, names_in, nested_codes
from fxgraft.cache.machine import own_version
from fxgraft.errors import headline
from fxgraft.graph import traits
from fxgraft.graph.identity import tensor_digest
from fxgraft.graph.names import OpSet

log = logging.getLogger(__name__)

CONSTANTS: tuple[type, ...] = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)
_SHOWN_BY_REPR: tuple[type, ...] = (*CONSTANTS, PurePath, re.Pattern, enum.Enum, torch.Tag, torch.finfo, torch.iinfo)
_SHOWN_BY_REPR += (np.dtype, np.ufunc)
_IMMUTABLE_TYPE = 1 << 8
_MOST_OBJECTS = 200_000


class Unkeyable(Exception):
    """Something was reached whose behaviour cannot be told from the outside."""


def fingerprint(value: Any) -> str | None:
    """The same in every process for as long as the behaviour is; None if that cannot be promised."""
    try:
        return key_of(value)
    except Unkeyable as error:
        log.info("Not cached: %s", error)
        return None


def key_of(value: Any) -> str:
    """The fingerprint, or `Unkeyable` with the reason why there is none."""
    digest = _Digest()
    try:
        digest.add([sys.version, torch.__version__, own_version(), value])
    except RecursionError:
        raise Unkeyable("the objects that are reached lie too deep") from None
    except (RuntimeError, ValueError) as error:  # Such as a lazy module's tensor.
        raise Unkeyable(f"an object that is reached cannot be read ({headline(error)})") from error
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._seen: dict[Any, tuple[int, Any]] = {}

    def _text(self, text: object) -> None:
        self.hash.update(f"{len(str(text))}:{text}".encode(errors="surrogatepass"))

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            self._text(f"again {self._seen[key][0]}")
            return False
        if len(self._seen) > _MOST_OBJECTS:
            raise Unkeyable("too many objects are reached")
        self._seen[key] = len(self._seen), value
        return True

    def add(self, value: Any) -> None:
        self._text(type(value).__qualname__)
        if isinstance(value, HigherOrderOperator):
            self._text(value.name())
        elif isinstance(value, _SHOWN_BY_REPR) and libraries.is_versioned(type(value).__module__):
            self._text(repr(value))
        elif type(value) in (tuple, frozenset) or self._is_new(id(value), value):
            parts = list(self._parts(value))
            self._text(len(parts))
            for part in parts:
                self.add(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            yield from (value.dtype, tuple(value.shape), value.device, tensor_digest(value), type(value))
            yield {name: each for name, each in vars(value).items() if not name.startswith("_")}
        elif isinstance(value, enum.Enum):
            yield type(value), value.name, value.value, {n: each for n, each in vars(value).items() if n[0] != "_"}
        elif isinstance(value, _SHOWN_BY_REPR):
            base = next(each for each in _SHOWN_BY_REPR if isinstance(value, each))
            yield type(value), base.__repr__(value), getattr(value, "__dict__", None)  # type: ignore[call-arg]
        elif isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest())
        elif operators.is_op(value):
            for overload in sorted(OpSet(value).overloads, key=str):
                yield from _op_parts(overload)
        elif isinstance(value, OpSet):
            yield from (value.names, sorted(value.overloads, key=str))
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, types.CodeType):
            yield code_digest(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, (property, staticmethod, classmethod, functools.cached_property)):
            yield from (getattr(value, name, None) for name in ("fget", "__func__", "func"))
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            if not libraries.is_versioned(value.__name__) and not isinstance(value, custom_ops.NAMESPACES):
                yield {name: each for name, each in vars(value).items() if not name.startswith("__")}
        elif isinstance(value, type):
            yield value.__qualname__
            if not libraries.is_versioned(value.__module__):
                yield value.__bases__, own_members(value)
        elif isinstance(value, logging.Logger):
            yield value.name
        else:
            yield from _instance_parts(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        held = [cell.cell_contents for cell in function.__closure__ or () if is_filled(cell)]
        yield from (held, function.__defaults__, function.__kwdefaults__)
        if libraries.is_versioned(function.__globals__.get("__name__")):
            yield function.__module__, function.__qualname__, function.__code__.co_firstlineno
            return
        yield from (function.__code__, vars(function))
        instructions = [each for code in nested_codes(function.__code__) for each in dis.get_instructions(code)]
        names = names_in(function.__code__)
        reached = [
            function.__globals__[each.argval]
            for each in instructions
            if each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and each.argval in function.__globals__
        ]
        reached += _imports(function, instructions)
        if way := libraries.way_outside(names, reached + held):
            raise Unkeyable(f"{function.__qualname__} uses {way}")
        yield from (*reached, *libraries.attributes(reached + held, names))
        strings = [each.argval for each in instructions if isinstance(each.argval, str)]
        # An op that the code names as `torch.ops.space.name`, or through a namespace that it holds.
        spaces = {each.name for each in reached + held if isinstance(each, custom_ops.NAMESPACES[1])}
        spaces |= set(strings) & set(torch.ops) if "ops" in strings else set()
        for space in sorted(spaces.difference(traits.TORCH_NAMESPACES)):
            yield [
                operators.find_packet(f"{space}::{name}")
                for name in names
                if name.isidentifier() and not name.startswith("__")
            ]


def _imports(function: types.FunctionType, instructions: Sequence[dis.Instruction]) -> Iterator[Any]:
    """The modules that the function imports as it runs, and what it takes from them."""
    instructions = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    for at, each in enumerate(instructions):
        if each.opname == "IMPORT_NAME":
            level, names = (before.argval for before in instructions[at - 2 : at])
            try:
                module = __import__(each.argval, function.__globals__, None, names, level)
                yield from (module, *(getattr(module, name) for name in names or ()))
            except (ImportError, AttributeError, KeyError) as error:
                raise Unkeyable(f"the import of {each.argval!r} inside a function cannot be followed") from error


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


OWN_OPS: dict[str, Any] = {}
"""Each `fg.op` by name. It tells itself what compiled code depends on."""


def _op_parts(overload: OpOverload) -> Iterator[Any]:
    yield str(operators.schema_of(overload)), tuple(overload.tags)
    if (own := OWN_OPS.get(overload.name())) is not None and own.overload is overload:
        yield own.traced_parts()
    elif traits.is_custom(overload):
        code = custom_ops.tracing_code(overload)
        if code is None:
            raise Unkeyable(f"{overload.name()} is a composite op, or has a rule that torch does not show")
        yield code


def _instance_parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    yield kind
    if isinstance(value, (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)):
        owner = getattr(value, "__self__", None)
        home = getattr(getattr(value, "__objclass__", value), "__module__", None) or type(owner).__module__
        if not libraries.is_versioned(home):
            raise Unkeyable(f"{value!r} is compiled code")
        yield value.__qualname__, None if isinstance(owner, types.ModuleType) or home.startswith("torch") else owner
        return
    if (kind.__module__ in ("typing", "types", "inspect") and kind is not types.SimpleNamespace) or isinstance(
        value, types.MemberDescriptorType
    ):
        yield re.sub(r" at 0x\w+", "", repr(value))
        return
    if isinstance(value, (set, frozenset)):
        yield sorted(value, key=repr)
    elif isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, dict):
        yield from value.items()
    elif hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
        yield value.__wrapped__
        return
    elif not keeps_state_in_python(kind):
        raise Unkeyable(f"the state of a {kind.__qualname__} is hidden")
    state = value.fingerprint_state() if hasattr(kind, "fingerprint_state") else getattr(value, "__dict__", {})
    slots = [
        name
        for base in kind.__mro__
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType)
    ]
    yield from state.items()
    yield from ((name, getattr(value, name, None)) for name in slots if not name.startswith("__"))


def keeps_state_in_python(kind: type) -> bool:
    return all(base is object or base is types.SimpleNamespace or _is_python_class(base) for base in kind.__mro__)


def _is_python_class(kind: type) -> bool:
    """Whether a class statement made it, so that its instances keep their state where Python can read it."""
    return (
        "__module__" in vars(kind)
        and not kind.__flags__ & _IMMUTABLE_TYPE
        and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
        and "pybind11" not in type(kind).__name__
    )


def own_members(kind: type) -> dict[str, Any]:
    """A class's methods and data, less the notes that Python, `abc` and `enum` keep there."""
    notes = re.compile(r"__.*|_abc.*|_[^_].*[^_]_")
    own = vars(kind).items()
    return {name: each for name, each in own if isinstance(each, types.FunctionType) or not notes.fullmatch(name)}
