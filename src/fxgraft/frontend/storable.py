"""Gathering what a warm start needs of one compile, or the reason why it cannot be stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import aot
from fxgraft._torch.bare import BareCall, bare_call
from fxgraft._torch.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxgraft.graph import op_name
from fxgraft.graph.captured import is_importable
from fxgraft.graph.listing import Listing, input_names
from fxgraft.graph.values import attribute
from fxgraft.observer import Observer, Role
from fxgraft.runtime.alias_guard import Apart


class Storable(Observer):
    """It holds neither the model nor the capture, as compiled code may keep its observer."""

    def __init__(self, obstacle: str | None) -> None:
        self.obstacle = obstacle
        self.modes: Mapping[str, Any] = {}
        self.conditions: Mapping[str, str] = {}
        self.ops: set[str] = set()
        self.call: BareCall | None = None
        self.run: aot.Run | None = None
        self._inputs: list[str] | None = None

    def note_captured(self, module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
        """Look at Dynamo's graph, and return whether it can be stored so far."""
        if self._inputs is not None:
            self.obstacle = "DistributedDataParallel has cut the graph at its buckets"
        self._inputs = input_names(module.graph)
        if self.obstacle is None:
            self.apart = Apart.of(module.graph, inputs)
            nodes = [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
            calls = {node.target: node for node in nodes if node.op not in ("placeholder", "output", "call_method")}
            self.ops = {name for node in calls.values() if "::" in (name := op_name(node).partition(".")[0])}
            if opaque := next(filter(_is_opaque, calls.values()), None):
                name = getattr(opaque.target, "__name__", opaque.target)
                self.obstacle = f"the graph calls {name}, which Dynamo has not looked into"
        return self.obstacle is None

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        if role == "forward":
            self.obstacle = "the call needs gradients"
        elif role == "inference" and self._inputs is not None:
            self.call = bare_call(graph_module, len(self._inputs))
            listing = Listing(graph_module, self._inputs)
            self.digest = listing.digest if listing.is_static else None

    def compiled(self, run: aot.Run, role: Role) -> aot.Run:
        self.run = run
        return run


def _is_opaque(node: fx.Node) -> bool:
    """Return whether a node may stand for Python code that no guard covers."""
    if node.op != "call_function":
        return not isinstance(attribute(node), (torch.Tensor, fx.GraphModule))
    if isinstance(node.target, HigherOrderOperator):  # One with no subgraph finds its function in a table.
        held = [attribute(argument) for argument in node.all_input_nodes if argument.op == "get_attr"]
        return not any(isinstance(value, fx.GraphModule) for value in held)
    return not isinstance(node.target, (OpOverload, OpOverloadPacket)) and not is_importable(node.target)
