"""Torch's own decompositions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table

from fxgraft._torch.operators import OpOverload
from fxgraft.graph.traits import is_dispatched

EXPORT_GUARDS = "_guards_fn"
"""The child module through which an exported program checks its inputs."""


def is_composite(op: OpOverload) -> bool:
    """Whether tracing opens `op` by itself."""
    return is_dispatched(op) and op._can_decompose()


def registered(op: OpOverload) -> Callable[..., Any] | None:
    """A function that computes `op` from other ops. It may return `NotImplemented`."""
    return decomposition_table.get(op) or (op.decompose if is_composite(op) else None)
