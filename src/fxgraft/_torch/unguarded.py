"""What Dynamo relies on with no guard, as it seldom changes in one process. It may differ in another, or another layer."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._guards import Source

from fxgraft._torch import guards, sources

_ATTRIBUTES = guards.Look("sorted({0}.__dict__)", "==")
_KEYS = guards.Look("set({0})", "==")
_KEEP_NOTES = ("torch", "fxgraft", "builtins")
"""Their objects gain attributes as they are used."""


class MissingKeys:
    """Counts the `KeyError`s that the traced code has met. Dynamo puts no guard on the key that was missing."""

    def __init__(self, tx: Any) -> None:
        self.count = 0
        raised = tx.exn_vt_stack.set_current_exception

        def counted(error: Any, *args: Any, **kwargs: Any) -> Any:
            self.count += getattr(error, "exc_type", None) is KeyError
            return raised(error, *args, **kwargs)

        tx.exn_vt_stack.set_current_exception = counted


def looks(read: Iterable[Source], values: sources.Evaluator, keys: bool) -> Iterator[tuple[Source, guards.Look]]:
    """Which attributes each object has, for `vars` and `__getattr__`. With `keys`, which keys each dict has."""
    for source in read:
        value = values.value(source)
        if keys and isinstance(value, dict):
            yield source, _KEYS
        elif isinstance(value, torch.nn.Module):
            if type(value).__getattr__ is not torch.nn.Module.__getattr__:
                yield source, _ATTRIBUTES
        elif type(value).__dictoffset__ and type(value).__module__.partition(".")[0] not in _KEEP_NOTES:
            if not isinstance(value, (type, types.ModuleType, torch.Tensor)):
                yield source, _ATTRIBUTES
