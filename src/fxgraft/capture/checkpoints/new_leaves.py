"""Dropping a `requires_grad_()` whose gradient nobody can read.

Transformers calls it on the output of a frozen embedding, for the sake of checkpoints that a graph does not need.
Dynamo breaks the graph there, since AOTAutograd would not track the new leaf.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxgraft.graph.values import tensors_in, value_of
from fxgraft.ops.gradient import reached_from

_CHECK = "_check_requires_grad_intermediate_outputs"


def drop_if_unseen(output: Any) -> None:
    if (check := getattr(output, _CHECK, None)) is None:
        return

    def checking(results: Sequence[Any], tx: Any) -> None:
        calls = output.graph.find_nodes(op="call_method", target="requires_grad_")
        leaves = [leaf for leaf in output.leaf_var_creation_order if leaf.is_tensor() and not leaf.source]
        are_all = {leaf.as_proxy().node for leaf in leaves} == {call.args[0] for call in calls}
        if not (calls and are_all and not _reads_gradients(output) and _need_gradients_anyway(output.graph, results)):
            return check(results, tx)
        for call in calls:
            for node in call.prev, call.next, call:  # Dynamo switches a mode on and off around the call.
                output.remove_node(node)
        return None

    setattr(output, _CHECK, checking)


def _reads_gradients(output: Any) -> bool:
    nodes = [node for node in output.graph.nodes if node.op.startswith("call_")]
    inside = any(node.target is torch.autograd.grad or "hook" in str(node.target) for node in nodes)
    return inside or bool(output.backward_state or output.side_effects.tensor_hooks)


def _need_gradients_anyway(graph: fx.Graph, results: Sequence[Any]) -> bool:
    """Return whether each result that needs a gradient leads back to an input, which the new leaf itself does not."""
    inputs = tensors_in([value_of(node) for node in graph.find_nodes(op="placeholder")])
    tensors = [value_of(result.as_proxy().node) for result in results if result.is_tensor()]
    known = set(map(id, inputs))
    return all(reached_from([tensor], inputs) & known for tensor in tensors if tensor.requires_grad)
