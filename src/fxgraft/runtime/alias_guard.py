"""Dynamo does not guard that a written input stays apart from the others, yet the lowered graph relies on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, graph_modules
from fxgraft.graph.values import value_of


@dataclass(frozen=True)
class InputAliasGuard:
    """Holds the inputs that could come to overlap a mutated one, and how many storages they had when captured."""

    positions: Sequence[int]
    storages: int
    test: str
    """The same as an expression on the variables of the captured frame."""

    @staticmethod
    def of(captured: fx.Graph, inputs: Sequence[Any]) -> InputAliasGuard:
        """Make the guard of a captured graph."""
        nodes = captured.find_nodes(op="placeholder")
        values = enumerate(map(value_of, nodes))
        dense = {at: fake for at, fake in values if type(fake) is fakes.FakeTensor and fake.layout == torch.strided}
        watched = list(dense) if any(map(fakes.was_written, dense.values())) else []
        storages = len({fakes.storage_address(inputs[at]) for at in watched})
        names = ", ".join(graph_modules.source_name(nodes[at]) for at in watched)
        return InputAliasGuard(watched, storages, f"len(set(map(___storage, [{names}]))) >= {storages}")

    def holds(self, inputs: Sequence[Any]) -> bool:
        return len(set(map(fakes.storage_address, map(inputs.__getitem__, self.positions)))) >= self.storages

    def guarding(self, compiled: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs `compiled`, or `otherwise` for a call in which more inputs share storage."""
        if self.storages < 2:
            return compiled
        return lambda *inputs: (compiled if self.holds(inputs) else otherwise)(*inputs)
