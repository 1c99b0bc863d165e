"""One step of an offload plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import fx

from fxgraft.graph.source import Where

WEIGHT = "weight"
"""The entry of a block's placeholder's `meta` that says whether it is a weight that a delegate may freeze."""
CACHE = "cache"
"""The entry of a block's `meta` that holds the backend's cache, or None."""


class Delegate(Protocol):
    """A runtime that can run some ops. `docs/offload.md` lists the optional members."""

    def supports(self, node: fx.Node) -> bool: ...

    def compile(self, graph_module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Sequence[Any]]: ...


def delegate_name(delegate: Delegate) -> str:
    return str(getattr(delegate, "name", type(delegate).__name__))


@dataclass(frozen=True)
class Reason:
    """Why one call stays in PyTorch."""

    op: str
    why: str
    where: Where

    def __str__(self) -> str:
        return f"{self.op} at {self.where}: {self.why}"


@dataclass(frozen=True, eq=False)
class Block:
    """Calls that run together on one delegate, or in PyTorch."""

    delegate: Delegate | None
    """None for PyTorch."""
    make_graph: Callable[[], fx.GraphModule] = field(repr=False)
    ops: int
    """How many compute ops of the planned graph it holds. Views, `getitem`, constants and size arithmetic are none."""
    causes: tuple[Reason, ...] = ()
    """One for each op left in PyTorch. A delegate's block has some only if another delegate failed to compile them."""

    @functools.cached_property
    def graph(self) -> fx.GraphModule:
        """The block's calls, which return a tuple. Nothing edits it."""
        return self.make_graph()

    @property
    def name(self) -> str:
        return "PyTorch" if self.delegate is None else delegate_name(self.delegate)

    @property
    def reasons(self) -> list[str]:
        """The causes as sentences."""
        return [str(each) for each in self.causes]


def coverage(blocks: Sequence[Block]) -> float:
    """The share of compute ops that run on a delegate; 0 where there are none."""
    return sum(block.ops for block in blocks if block.delegate is not None) / max(sum(block.ops for block in blocks), 1)
