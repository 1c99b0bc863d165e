"""What a block's graph tells its delegate, and how much of a graph the blocks cover."""

from __future__ import annotations

from collections.abc import Sequence

from fxgraft.observer import Block

WEIGHT = "weight"
"""The entry of a block's placeholder's `meta` that says whether it is a weight that a delegate may freeze."""
CACHE = "cache"
"""The entry of a block's `meta` that holds the backend's cache, or None."""


def coverage(blocks: Sequence[Block]) -> float:
    """The share of compute ops that run on a delegate; 0 where there are none."""
    return sum(block.ops for block in blocks if block.delegate is not None) / max(sum(block.ops for block in blocks), 1)
