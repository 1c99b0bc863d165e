"""From a function's annotations to a dispatcher schema, with the same result on every supported torch."""

from __future__ import annotations

import collections.abc
import inspect
import json
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxgraft._torch.dispatch import parse_schema

_SIMPLE = {
    torch.Tensor: "Tensor",
    torch.nn.Parameter: "Tensor",
    int: "SymInt",
    torch.SymInt: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    complex: "Scalar",
    numbers.Number: "Scalar",
    torch.dtype: "ScalarType",
    torch.device: "Device",
    torch.layout: "Layout",
    torch.memory_format: "MemoryFormat",
    torch.Size: "SymInt[]",
}
_ELEMENTS = ("Tensor", "Tensor?", "SymInt", "float", "bool", "str", "Scalar")
_RESULTS = ("Tensor", "Tensor?", "Tensor[]", "SymInt", "float", "bool", "Scalar")
_ENUM_CODES: dict[Any, int] = {torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4}
_ENUM_CODES |= {torch.float32: 6, torch.float64: 7, torch.complex64: 9, torch.complex128: 10, torch.bool: 11}
_ENUM_CODES |= {torch.float16: 5, torch.bfloat16: 15, torch.float8_e5m2: 23, torch.float8_e4m3fn: 24}
_ENUM_CODES |= {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1}
_ENUM_CODES |= {torch.channels_last: 2, torch.channels_last_3d: 3}
# For annotations kept as strings, whose names were imported inside a function or only for a type checker.
_USUAL_NAMES = {**{name: getattr(typing, name) for name in typing.__all__}, "torch": torch, "Tensor": torch.Tensor}
_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    default: Any
    keyword_only: bool
    written: bool
    sequence: Callable[[Any], Any] | None  # What the function expects in place of the dispatcher's list.
    default_fits: bool = True  # A schema cannot spell some defaults, such as infinity.


@dataclass(frozen=True)
class Schema:
    parameters: tuple[Parameter, ...]
    results: tuple[str, ...]

    def __str__(self) -> str:
        parts = []
        unspelled = {name for _, name, _ in self.unspelled_defaults()}
        for index, parameter in enumerate(self.parameters):
            if parameter.keyword_only and "*" not in parts:
                parts.append("*")
            kind = parameter.type.replace("Tensor", f"Tensor(a{index}!)") if parameter.written else parameter.type
            shown = parameter.default is not _NO_DEFAULT and parameter.name not in unspelled
            default = f"={_default_text(parameter.default, parameter.type)}" if shown else ""
            parts.append(f"{kind} {parameter.name}{default}")
        results = self.results[0] if len(self.results) == 1 else f"({', '.join(self.results)})"
        return f"({', '.join(parts)}) -> {results}"

    def unspelled_defaults(self) -> tuple[tuple[int, str, Any], ...]:
        """Return the position, name and value of each default that the schema leaves out.

        Those are the ones it cannot spell, and the positional ones before them.
        """
        last = max(
            (
                at
                for at, parameter in enumerate(self.parameters)
                if not (parameter.default_fits or parameter.keyword_only)
            ),
            default=-1,
        )
        return tuple(
            (at, parameter.name, parameter.default)
            for at, parameter in enumerate(self.parameters)
            if parameter.default is not _NO_DEFAULT and (at < last or not parameter.default_fits)
        )

    @property
    def needs_completing(self) -> bool:
        """Return whether what the dispatcher passes may differ from what the function expects."""
        return any(parameter.default is not _NO_DEFAULT or parameter.sequence for parameter in self.parameters)

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return one value for each parameter, with the defaults that the dispatcher leaves out."""
        return [*args, *(kwargs.get(parameter.name, parameter.default) for parameter in self.parameters[len(args) :])]

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call `function` with one value for each parameter."""
        args, kwargs = [], {}
        for parameter, value in zip(self.parameters, values, strict=True):
            if parameter.sequence is not None and value is not None:
                value = parameter.sequence(value)
            if parameter.keyword_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return function(*args, **kwargs)

    def completing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` as the dispatcher may call it: with defaults left out, and lists for tuples."""
        if not self.needs_completing:
            return function
        if any(parameter.sequence for parameter in self.parameters):
            return lambda *args, **kwargs: self.call(function, self.values(args, kwargs))
        defaults = tuple(parameter.default for parameter in self.parameters if not parameter.keyword_only)
        keywords = {parameter.name: parameter.default for parameter in self.parameters if parameter.keyword_only}
        if keywords:
            return lambda *args, **kwargs: function(*args, *defaults[len(args) :], **(keywords | kwargs))
        return lambda *args: function(*(args + defaults[len(args) :]))

    def written(self, values: Sequence[Any]) -> list[torch.Tensor]:
        """Return the tensors among `values` that the op declares it writes."""
        return tensors_in(
            [value for parameter, value in zip(self.parameters, values, strict=True) if parameter.written]
        )


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in an op's arguments or result, in order."""
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return an op's arguments or result with each tensor replaced, in the order of `tensors_in`."""
    if isinstance(value, (list, tuple)):
        mapped = [map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, torch.Tensor) else value


def infer_schema(name: str, function: Callable[..., Any], mutates: str | Iterable[str] = ()) -> Schema:
    """Return the schema that `function`'s annotations describe. `name` is the op's, for errors."""
    signature = inspect.signature(function)
    written = {mutates} if isinstance(mutates, str) else set(mutates)
    if unknown := written - signature.parameters.keys():
        raise ValueError(f"{name}: mutates names {sorted(unknown)}, but the parameters are {[*signature.parameters]}")
    scope = _scope(function)
    parameters = []
    for parameter in signature.parameters.values():
        try:
            parameters.append(_parameter(parameter, scope, parameter.name in written))
        except TypeError as error:
            raise TypeError(f"{name}: parameter {parameter.name!r} {error}") from None
    try:
        return Schema(tuple(parameters), _results(_resolve(signature.return_annotation, scope)))
    except TypeError as error:
        raise TypeError(f"{name}: the return value {error}") from None


def _scope(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(getattr(function, "func", function))
    return {**_USUAL_NAMES, **getattr(inner, "__globals__", {})}


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        raise TypeError("has no type annotation")
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        hint = typing.get_type_hints(holder, scope, {})["value"]
    except Exception as error:
        raise TypeError(f"has the annotation {annotation!r}, which cannot be evaluated: {error}") from None
    if isinstance(hint, types.GenericAlias):  # Python 3.10 leaves the string in list["Tensor"] as it is.
        args = tuple(_resolve(arg, scope) if isinstance(arg, str) else arg for arg in hint.__args__)
        return types.GenericAlias(typing.cast(type, hint.__origin__), args)
    return hint


def _parameter(parameter: inspect.Parameter, scope: dict[str, Any], written: bool) -> Parameter:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError("is variadic, which no schema can hold; take a list")
    hint = _resolve(parameter.annotation, scope)
    kind = _type_text(hint)
    if kind is None:
        raise TypeError(
            f"has the type {hint}, which no schema can hold. Use Tensor, int, float, bool, str, torch.dtype or "
            "torch.device, a list of one of the first five, or any of these | None"
        )
    if parameter.default is None and not kind.endswith("?"):
        kind += "?"
    if written and not kind.startswith("Tensor"):
        raise TypeError(f"is named in mutates, but it is a {kind}, and only tensors can be written")
    keyword_only = parameter.kind is parameter.KEYWORD_ONLY
    default = torch.device(parameter.default) if _is_device_name(parameter.default, kind) else parameter.default
    result = Parameter(parameter.name, kind, default, keyword_only, written, _sequence(hint))
    if not _parses(replace(result, default=_NO_DEFAULT)):
        raise TypeError("has a name that no schema can hold")
    return replace(result, default_fits=_parses(result))


def _parses(parameter: Parameter) -> bool:
    try:
        parse_schema(f"probe::probe{Schema((parameter,), ())}")
    except (RuntimeError, IndexError):
        return False
    return True


def _is_device_name(default: Any, kind: str) -> bool:
    return kind.startswith("Device") and isinstance(default, str)


def _members(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _sequence(hint: Any) -> Callable[[Any], Any] | None:
    kinds = {typing.get_origin(member) or member for member in _members(hint)} - {types.NoneType}
    return kinds.pop() if kinds in ({tuple}, {torch.Size}) else None


def _type_text(hint: Any) -> str | None:
    members = _members(hint)
    if len(members) > 1:
        kinds = {_type_text(member) for member in members if member is not types.NoneType}
        kind = kinds.pop() if len(kinds) == 1 else "Scalar" if kinds <= {"SymInt", "float", "bool", "Scalar"} else None
        return kind and kind + "?" * (types.NoneType in members)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        kinds = {_SIMPLE.get(type(arg)) for arg in args}
        return kinds.pop() if len(kinds) == 1 else None
    if origin in (list, tuple, collections.abc.Sequence):
        kinds = {_type_text(arg) for arg in args if arg is not Ellipsis}
        return f"{kinds.pop()}[]" if len(kinds) == 1 and kinds <= set(_ELEMENTS) else None
    return _SIMPLE.get(hint) if isinstance(hint, type) else None


def _results(hint: Any) -> tuple[str, ...]:
    if hint is types.NoneType:
        return ()
    args = typing.get_args(hint)
    several = typing.get_origin(hint) is tuple and Ellipsis not in args
    kinds = tuple(_type_text(arg) or "" for arg in (args if several else (hint,)))
    if not set(kinds) <= set(_RESULTS) or (several and len(kinds) < 2):
        raise TypeError(
            f"has the type {hint}, which no schema can hold. Return None, a Tensor, a list of tensors, a number, "
            "or a tuple of two or more of these"
        )
    return kinds


def _default_text(value: Any, kind: str) -> str:
    base = kind.removesuffix("?")
    if value is None:
        return "None"
    if base.endswith("[]") and isinstance(value, (list, tuple)):
        return f"[{', '.join(_default_text(item, base[:-2]) for item in value)}]"
    if base in ("ScalarType", "Layout", "MemoryFormat") and _SIMPLE.get(type(value)) == base:
        return str(_ENUM_CODES.get(value, "unknown"))
    if (base == "str" and isinstance(value, str)) or (base == "Device" and isinstance(value, torch.device)):
        return json.dumps(str(value))
    if base == "float" and isinstance(value, (int, float)):
        return repr(float(value))
    if type(value) in {"SymInt": (int,), "bool": (bool,), "Scalar": (int, float, bool)}.get(base, ()):
        return repr(value)
    raise TypeError(f"has the default {value!r}, which is not of its type")
