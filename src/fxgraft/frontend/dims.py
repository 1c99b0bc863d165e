"""Dimensions of a model's inputs that the user has named as dynamic, with their ranges."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Dim:
    """Names a size that varies from `min` to `max`, both included. `fg.warm_up` passes it by its `name`.

    Example:
        >>> fast = fg.compile(lambda x: x.sin(), dynamic={"x": {0: fg.Dim("rows", 1, 64)}})
    """

    name: str
    min: int
    max: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ValueError(f"A Dim's name must be an identifier, not {self.name!r}")
        if not (type(self.min) is type(self.max) is int and 0 <= self.min <= self.max):
            raise ValueError(f"{self.name} needs whole numbers with 0 <= min <= max, not {self.min!r} and {self.max!r}")


Dynamic = Mapping[str, Mapping[int, Dim]]
"""For an argument's name, or a dotted path from it to a tensor, the `Dim` of each axis that varies."""


class NamedDims:
    def __init__(self, dynamic: Dynamic, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._positional = [param.name for param in parameters if param.kind <= param.POSITIONAL_OR_KEYWORD]
        names = [param.name for param in parameters]
        takes_any = any(param.kind is param.VAR_KEYWORD for param in parameters)
        self._dims: dict[str, Dim] = {}
        for path, axes in dynamic.items():
            if not isinstance(axes, Mapping) or not all(type(a) is int and type(d) is Dim for a, d in axes.items()):
                raise TypeError(f"dynamic[{path!r}] must map axes to fg.Dim, as in {{1: tokens}}, not be {axes!r}")
            if not takes_any and path.split(".")[0] not in names:
                raise ValueError(f"dynamic names {path!r}, but the parameters are {', '.join(names)}")
            for dim in axes.values():
                if self._dims.setdefault(dim.name, dim) != dim:
                    raise ValueError(f"{dim.name} is given two ranges")
        self._paths = [(path, path.split("."), dict(axes)) for path, axes in dynamic.items()]
        self.unseen = set(dynamic)
        """The paths at which no call has had a tensor."""

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[torch.Tensor, int]]:
        """Return the tensors of a call with their dynamic axes. Raise for a size that is not as it was named."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        found = []
        sizes: dict[str, tuple[str, int]] = {}
        for path, steps, axes in self._paths:
            for tensor in _tensors_at(given, steps):
                self.unseen.discard(path)
                shape = tensor.shape
                for axis, dim in axes.items():
                    if not -len(shape) <= axis < len(shape):
                        raise ValueError(f"{path} has {len(shape)} dimensions, so {dim.name} cannot be its axis {axis}")
                    size = shape[axis]
                    if not dim.min <= size <= dim.max:
                        raise ValueError(f"{dim.name} is {size} in {path}, outside its range {dim.min} to {dim.max}")
                    first, there = sizes.setdefault(dim.name, (path, size))
                    if there != size:
                        raise ValueError(f"{dim.name} is {there} in {first}, but {size} in {path}")
                    if size > 1:
                        found.append((tensor, axis % len(shape)))
        return found

    def samples(self) -> list[dict[str, int]]:
        """Return middling sizes, as the compiler tunes for the first that it sees, and then each mix of the ends.

        Torch compiles the sizes 0 and 1 apart from all others, so each counts as a range of its own.
        """
        dims = self._dims.values()
        middle = tuple(min(round(math.sqrt(max(dim.min, 2) * dim.max)), dim.max) for dim in dims)
        ends = [sorted({dim.max, dim.min, *range(dim.min, min(dim.max, 2) + 1)}, reverse=True) for dim in dims]
        return [dict(zip(self._dims, mix, strict=True)) for mix in dict.fromkeys([middle, *itertools.product(*ends)])]


def _tensors_at(value: Any, steps: Sequence[str]) -> list[torch.Tensor]:
    if not steps:
        return [value] if isinstance(value, torch.Tensor) else []
    return [tensor for child in _children(value, steps[0]) for tensor in _tensors_at(child, steps[1:])]


def _children(value: Any, step: str) -> Sequence[Any]:
    if isinstance(value, (list, tuple)) and (step == "*" or step.isdecimal()):
        return value if step == "*" else value[int(step) : int(step) + 1]
    if isinstance(value, dict):
        return list(value.values()) if step == "*" else [value.get(step)]
    return [getattr(value, step, None)]
