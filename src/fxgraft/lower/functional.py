"""Lowering a captured graph through AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from fxgraft._torch import aot, fakes
from fxgraft._torch.collectives import drop_copies_back
from fxgraft._torch.operators import packet_name
from fxgraft.graph import op_name
from fxgraft.lower import rng
from fxgraft.lower.dialects import set_dialects, with_opened
from fxgraft.lower.floats import note_floats, open_floats
from fxgraft.lower.layers import lower_layers_once
from fxgraft.lower.stand_ins import StandIns
from fxgraft.lower.tracing import Dialect
from fxgraft.lower.training import mark_backward
from fxgraft.lower.written_views import correct_slices, write_data_dependent_slices_as_copies
from fxgraft.observer import Role, Run


class LaterStages(Protocol):
    def rewrite(self, module: fx.GraphModule, joint: bool) -> None: ...

    def build(self, module: fx.GraphModule, role: Role, weights: Mapping[fx.Node, torch.Tensor]) -> Run: ...


def lower(
    captured: fx.GraphModule, inputs: Sequence[Any], dialect: Dialect, later: LaterStages, layers_once: bool
) -> Callable[..., Any]:
    """Lower `captured`, which it takes over, and hand the result to the later stages.

    The callable returned has the captured graph's behaviour: its writes to inputs, aliasing and gradients.
    """
    stand_ins = StandIns(dialect.preserved_ops)
    placeholders = captured.graph.find_nodes(op="placeholder")
    weights = {
        i: value
        for i, (node, value) in enumerate(zip(placeholders, inputs, strict=False))
        if aot.is_weight(node, value)
    }
    floats = open_floats(captured.graph)
    rng.keep_unused_draws(captured)
    _keep_whole(captured, dialect, stand_ins, lower_layers_once(captured, dialect, stand_ins) if layers_once else ())
    write_data_dependent_slices_as_copies(captured)

    def rewrite(module: fx.GraphModule, forward_outputs: int | None) -> None:
        stand_ins.expand(module)
        drop_copies_back(module.graph)
        correct_slices(module.graph)
        note_floats(module.graph, floats)
        module.graph.eliminate_dead_code()
        if dialect.finish is not None:
            dialect.finish(module)
        if forward_outputs is not None:
            mark_backward(module.graph, forward_outputs)
        set_dialects(module, [dialect] if forward_outputs is None else with_opened(dialect))
        later.rewrite(module, joint=forward_outputs is not None)

    def before_partition(joint: fx.GraphModule, forward_outputs: int) -> None:
        rewrite(joint, forward_outputs)
        with rng.calls_made_distinct(joint):
            aot.eliminate_common_subexpressions(joint)
        rng.save_draws(joint.graph)

    def build(module: fx.GraphModule, role: Role) -> Run:
        if role == "inference":
            rewrite(module, None)
        elif role == "backward":
            rng.drop_forward_draws(module.graph)
        rng.describe_replayed_draws(module.graph)
        positions = {node: aot.input_position(node) for node in module.graph.find_nodes(op="placeholder")}
        # Nothing compiled may keep the weights alive, or the backward graph take the forward's positions for its own.
        found = {} if role == "backward" else {node: weights[i] for node, i in positions.items() if i in weights}
        weights.clear()
        return later.build(module, role, found)

    return aot.autograd(
        captured,
        inputs,
        inference=lambda module: build(module, "inference"),
        joint=before_partition,
        forward=lambda module: build(module, "forward"),
        backward=lambda module: build(module, "backward"),
    )


def _keep_whole(
    captured: fx.GraphModule, dialect: Dialect, stand_ins: StandIns, layers: Sequence[fx.GraphModule]
) -> None:
    names = {packet_name(op) for op in dialect.preserved_ops}
    for module in dict.fromkeys(each for each in (*captured.modules(), *layers) if isinstance(each, fx.GraphModule)):
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method") and op_name(node).partition(".")[0] in names:
                function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
                node.op, node.target = "call_function", _unopened(function, stand_ins)
                module.recompile()


def _unopened(function: Callable[..., Any], stand_ins: StandIns) -> Callable[..., Any]:
    def unopened(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in fakes.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not all(map(aot.is_plain, tensors)) or aot.needs_gradient(tensors):
            return function(*args, **kwargs)
        with stand_ins.catching():
            return function(*args, **kwargs)

    return unopened
