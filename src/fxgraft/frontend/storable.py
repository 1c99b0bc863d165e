"""Whether a captured graph can be stored for a warm start."""

from __future__ import annotations

import torch
from torch import fx

from fxgraft._torch import graph_modules
from fxgraft._torch.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxgraft.backend import Backend
from fxgraft.graph import op_name
from fxgraft.graph.captured import is_importable
from fxgraft.graph.subgraphs import graph_modules_in
from fxgraft.graph.values import attribute
from fxgraft.observer import Observer


def obstacle_in(backend: Backend) -> str | None:
    """Return why no capture is stored for this backend, if so."""
    if type(backend.observer) is not Observer:
        return "an observer is watching the stages"
    if not backend.piece_compiler.is_built_in:
        return "the backend has a compiler of the user's"
    return None


def ops_and_obstacle(captured: fx.GraphModule) -> tuple[set[str], str | None]:
    """Return the names of the ops that a captured graph calls, and why it cannot be stored, if so."""
    parts = graph_modules_in(captured)
    nodes = [node for part in parts for node in part.graph.nodes]
    calls = {node.target: node for node in nodes if node.op not in ("placeholder", "output", "call_method")}
    ops = {name for node in calls.values() if "::" in (name := op_name(node).partition(".")[0])}
    if any(map(graph_modules.has_checkpoint_policy, parts)):
        return ops, "a checkpoint has a context_fn, which Dynamo has not looked into"
    opaque = next((node.target for node in calls.values() if _is_opaque(node)), None)
    if opaque is None:
        return ops, None
    return ops, f"the graph calls {getattr(opaque, '__name__', opaque)}, which Dynamo has not looked into"


def _is_opaque(node: fx.Node) -> bool:
    """Return whether a node may stand for Python code that no guard covers."""
    if node.op != "call_function":
        return not isinstance(attribute(node), (torch.Tensor, fx.GraphModule))
    if isinstance(node.target, HigherOrderOperator):  # One with no subgraph finds its function in a table.
        held = [attribute(argument) for argument in node.all_input_nodes if argument.op == "get_attr"]
        return not any(isinstance(value, fx.GraphModule) for value in held)
    return not isinstance(node.target, (OpOverload, OpOverloadPacket)) and not is_importable(node.target)
