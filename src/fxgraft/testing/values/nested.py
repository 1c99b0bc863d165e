"""Nested values as flat lists of paths."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy
import torch

PLAIN = (type(None), numbers.Number, numpy.generic, str, bytes, enum.Enum, torch.dtype, torch.device, torch.layout)
"""Values that `==` compares."""


@dataclass(frozen=True)
class Container:
    """A container without its contents."""

    type: type
    keys: tuple[str, ...]


def flatten(value: Any, path: str, any_object: bool = False) -> dict[str, Any]:
    """Each container and leaf by its path, outermost first. With `any_object`, attributes are contents too."""
    return dict(_walk(value, path, any_object, ()))


def _walk(value: Any, path: str, any_object: bool, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (torch.Tensor, numpy.ndarray, type, FunctionType, slice, range, *PLAIN)):
        yield path, value
        return
    if any_object and isinstance(value, (set, frozenset)) and all(isinstance(each, PLAIN) for each in value):
        yield path, frozenset(value)
        return
    inside = _contents(value, any_object)
    if inside is None:
        raise TypeError(f"{path} is a {type(value).__name__}, which cannot be compared")
    yield path, Container(type(value), tuple(inside))
    if id(value) not in above:
        for key, each in inside.items():
            yield from _walk(each, path + key, any_object, (*above, id(value)))


def _contents(value: Any, any_object: bool) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {f"[{key!r}]": each for key, each in value.items()}
    if isinstance(value, tuple) and (names := getattr(value, "_fields", getattr(value, "__match_args__", None))):
        return {f".{name}": each for name, each in zip(names, value, strict=False)}
    if isinstance(value, (tuple, list, deque)):
        return {f"[{index}]": each for index, each in enumerate(value)}
    if dataclasses.is_dataclass(value):
        return {f".{each.name}": getattr(value, each.name, None) for each in dataclasses.fields(value)}
    is_cache = any(each.__module__.startswith("transformers.cache_utils") for each in type(value).__mro__)
    if is_cache or isinstance(value, SimpleNamespace) or (any_object and hasattr(value, "__dict__")):
        return {f".{name}": each for name, each in vars(value).items()}
    return None


def structure_difference(actual: Mapping[str, Any], expected: Mapping[str, Any], leaf_types: bool) -> str | None:
    """The first way in which two flattened values are laid out differently."""
    for path, want in expected.items():
        got = actual[path]
        either_holds = isinstance(got, Container) or isinstance(want, Container)
        if (either_holds or leaf_types) and _type_of(got) is not _type_of(want):
            return f"{path} is of type {_type_of(got).__name__}, not {_type_of(want).__name__}"
        if either_holds and set(got.keys) != set(want.keys):
            if issubclass(want.type, (tuple, list, deque)):
                return f"{path} has length {len(got.keys)}, not {len(want.keys)}"
            lacking = [f"lacks {key}" for key in want.keys if key not in got.keys]
            extra = [f"has an extra {key}" for key in got.keys if key not in want.keys]
            return f"{path} {' and '.join(lacking + extra)}"
    return None


def _type_of(entry: Any) -> type:
    if isinstance(entry, Container):
        return entry.type
    return torch.Tensor if isinstance(entry, torch.Tensor) else type(entry)
