"""What the graphs of a training step need: a joint graph's halves told apart, and a value for each node."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from fxgraft.graph import effects
from fxgraft.graph.values import value_of

BACKWARD = "fxgraft_backward"
"""The entry of `node.meta` that marks the nodes which only the backward pass needs."""


def mark_backward(graph: fx.Graph, forward_outputs: int) -> None:
    outputs: list[fx.Node] = []
    fx.node.map_arg(graph.output_node().args[0][:forward_outputs], outputs.append)  # type: ignore[index]
    forward = set(outputs)
    for node in reversed(graph.nodes):
        acts_in_forward = node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward") and node.is_impure()
        if node in forward or (node.op == "call_function" and acts_in_forward):
            forward.update(node.all_input_nodes)
        elif node.op == "call_function":
            node.meta[BACKWARD] = True


def describe_saved_draws(graph: fx.Graph) -> None:
    """The partitioner gives no fake value to the calls by which a checkpoint draws the same numbers twice."""
    for node in filter(effects.keeps_random_state, graph.nodes):
        if value_of(node) is None:
            node.meta["val"] = _from_users(node)


def _from_users(node: fx.Node) -> Any:
    items: dict[Any, fx.Node] = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return tuple(value_of(items[i]) if i in items else None for i in range(max(items) + 1)) if items else None
