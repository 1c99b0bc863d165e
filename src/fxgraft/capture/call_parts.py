"""What the arguments of a call hold, under the names by which Dynamo knows each value in our frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft.cache import objects

_DEEPEST = 6


@dataclass(frozen=True)
class CallPart:
    name: str
    value: Any
    is_nested: bool
    """Whether it lies inside an argument, as a KV cache's tensors do."""
    is_attribute: bool


def call_parts(frame_locals: Mapping[str, Any]) -> Iterator[CallPart]:
    """Yield each argument and all that it holds, outermost first. Modules, tensors and functions are not opened."""
    waiting = [(CallPart(f"L[{name!r}]", frame_locals[name], False, False), 0) for name in ("args", "kwargs")]
    seen: set[int] = set()
    for part, depth in waiting:
        value = part.value
        if depth:
            yield part
        is_open = isinstance(value, (list, tuple, dict)) or (objects.is_plain(type(value)) and not callable(value))
        if is_open and depth < _DEEPEST and id(value) not in seen and not isinstance(value, torch.Size):
            seen.add(id(value))
            held = objects.parts(value).items()
            waiting += [
                (CallPart(part.name + label, item, depth > 0, label[0] == "."), depth + 1) for label, item in held
            ]
