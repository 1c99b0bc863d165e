"""Telling the two halves of a joint graph apart."""

from __future__ import annotations

from torch import fx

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
