"""Comparing the whole state of two layers.

All must be equal but the values of tensors, and the values of a module's attributes that no traced code has read.
An object whose state cannot be seen is equal only to itself.
"""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import torch
from torch import nn

from fxgraft.cache import objects
from fxgraft.capture.guards import expressions
from fxgraft.capture.reuse.attribute_reads import AttributeReads

_READ_BY_DYNAMO = frozenset(vars(nn.Module()))


def first_difference(first: nn.Module, second: nn.Module, reads: AttributeReads) -> str | None:
    """Return the path from a layer to the first thing that differs in the other one, such as `.mlp.gain`."""
    seen: dict[tuple[int, int], object] = {}
    waiting: list[tuple[str, Any, Any, bool]] = [("", first, second, False)]
    for path, mine, other, whole in waiting:
        if mine is other or (id(mine), id(other)) in seen:
            continue
        seen[id(mine), id(other)] = mine, other
        if type(mine) is not type(other) or not _are_alike(mine, other):
            return path
        whole = whole or reads.is_read_whole(type(mine))
        parts, other_parts = _parts(mine), _parts(other)
        if odd := parts.keys() ^ other_parts.keys():
            return path + min(odd)
        if isinstance(mine, dict) and list(parts) != list(other_parts):
            return path
        everything = whole or not isinstance(mine, nn.Module)
        waiting += [
            (path + label, part, other_parts[label], whole)
            for label, part in parts.items()
            if everything or _matters(type(mine), label, other_parts[label], reads)
        ]
    return None


def _are_alike(mine: Any, other: Any) -> bool:
    """Compare two objects of one class, but for their parts."""
    if type(mine) in objects.CONSTANTS or isinstance(mine, np.generic):
        return repr(mine) == repr(other)
    if isinstance(mine, torch.Tensor):
        return expressions.agree(expressions.TENSOR, mine, other)
    if isinstance(mine, np.ndarray):
        return (mine.dtype, mine.shape, mine.strides) == (other.dtype, other.shape, other.strides)
    if isinstance(mine, types.FunctionType):
        return mine.__code__ is other.__code__ and mine.__globals__ is other.__globals__
    return objects.is_transparent(type(mine))


def _parts(value: Any) -> dict[str, Any]:
    parts = objects.parts(value)
    if isinstance(value, torch.Tensor):  # Dynamo leaves notes on those that it has met.
        return {label: part for label, part in parts.items() if not label.startswith("._dynamo")}
    return parts


def _matters(kind: type, label: str, other: Any, reads: AttributeReads) -> bool:
    """Return whether a part of a module could have changed what was traced."""
    name = label[1:]
    if name in _READ_BY_DYNAMO or not label.startswith(".") or callable(getattr(kind, name, None)):
        return True
    return reads.would_be_seen(kind, name, other)
