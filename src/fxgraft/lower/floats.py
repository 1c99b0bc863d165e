"""Python floats that Dynamo leaves open. It passes each as a tensor, and lowering forgets which float that was."""

from __future__ import annotations

import torch
from torch import fx

from fxgraft._torch import aot, fakes
from fxgraft.graph.values import value_of

OPEN_FLOAT = "fxgraft_float"
"""The entry of a lowered placeholder's `meta` that holds the symbolic float which the input stands for."""


def open_floats(captured: fx.Graph) -> dict[int, torch.SymFloat]:
    """By position among the inputs."""
    return {
        position: value_of(user)
        for position, node in enumerate(captured.find_nodes(op="placeholder"))
        for user in node.users
        if user.target == "item"
        and isinstance(value_of(user), torch.SymFloat)
        and fakes.hint(value_of(user)) is not None
    }


def note_floats(lowered: fx.Graph, floats: dict[int, torch.SymFloat]) -> None:
    for node in lowered.find_nodes(op="placeholder"):
        if (position := aot.input_position(node)) in floats:
            node.meta[OPEN_FLOAT] = floats[position]
