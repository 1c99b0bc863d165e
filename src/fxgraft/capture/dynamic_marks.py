"""Telling Dynamo which axes of a tensor vary, for one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")


@contextmanager
def marked_dynamic(axes: Iterable[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Mark axes as dynamic for a block. The tensors are the caller's, and are left as they were found."""
    before: list[tuple[torch.Tensor, dict[str, object]]] = []
    try:
        for tensor, axis in axes:
            own = vars(tensor)
            before.append((tensor, {name: own[name] for name in _MARKS if name in own}))
            own.update(zip(_MARKS, ({axis, *own.get(_MARKS[0], ())}, True), strict=True))
        yield
    finally:
        for tensor, found in reversed(before):
            for name in _MARKS:
                vars(tensor).pop(name, None)
            vars(tensor).update(found)
