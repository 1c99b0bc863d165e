"""Lowering a captured graph through AOTAutograd."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from fxgraft._torch import aot, fakes, graph_modules
from fxgraft._torch.operators import packet_name
from fxgraft.graph import edit, op_name
from fxgraft.graph.meta import BACKWARD, HANDED_ON, OPEN_FLOAT, RECOMPUTES, WEIGHT, WEIGHT_NAME, has_custom
from fxgraft.graph.source import member_path
from fxgraft.graph.subgraphs import all_nodes, graph_modules_in
from fxgraft.graph.values import attribute, nodes_in, tensors_in, value_of
from fxgraft.lower import direct, rng
from fxgraft.lower.layers import lower_layers_once
from fxgraft.lower.stand_ins import StandIns
from fxgraft.lower.tidy import drop_copies_back
from fxgraft.lower.tracing import Dialect, set_dialects, with_opened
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
    given = enumerate(zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=False))
    weights = {position: value for position, (node, value) in given if graph_modules.is_weight(node, value)}
    paths = list(map(graph_modules.source_name, captured.graph.find_nodes(op="placeholder")))
    names = {position: member_path(paths[position]) for position in weights}
    floats = _open_floats(captured.graph)
    rng.keep_unused_draws(captured)
    layers = lower_layers_once(captured, dialect, stand_ins) if layers_once else {}
    is_direct = bool(layers) and direct.may_be_pure(captured, inputs, layers)
    _preserve_ops(captured, dialect, stand_ins, [layer.captured for layer in layers.values()])
    write_data_dependent_slices_as_copies(captured)

    def rewrite(module: fx.GraphModule, forward_outputs: int | None) -> None:
        stand_ins.expand(module)
        for node in all_nodes(module.graph):
            if has_custom(node, HANDED_ON):
                node.meta["custom"] = custom = dict(node.meta["custom"])
                node.meta.update(custom.pop(HANDED_ON))
        drop_copies_back(module.graph)
        correct_slices(module.graph)
        for node in module.graph.find_nodes(op="placeholder"):
            if (position := aot.input_position(node)) in floats:
                node.meta[OPEN_FLOAT] = floats[position]
            if position in names:
                node.meta.update({WEIGHT: True, WEIGHT_NAME: names[position]})
        module.graph.eliminate_dead_code()
        if dialect.finish is not None:
            dialect.finish(module)
        if forward_outputs is not None:
            _mark_backward(module.graph, forward_outputs)
        set_dialects(module, [dialect] if forward_outputs is None else with_opened(dialect))
        later.rewrite(module, joint=forward_outputs is not None)

    def before_partition(joint: fx.GraphModule, forward_outputs: int) -> bool:
        rewrite(joint, forward_outputs)
        with rng.calls_made_distinct(joint):
            aot.eliminate_common_subexpressions(joint)
        rng.save_draws(joint.graph)
        return RECOMPUTES in joint.meta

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

    if is_direct and (stitched := direct.stitch(captured, layers, stand_ins)) is not None:
        return aot.without_autograd(stitched, lambda module: build(module, "inference"))
    return aot.autograd(
        captured,
        inputs,
        inference=lambda module: build(module, "inference"),
        joint=before_partition,
        forward=lambda module: build(module, "forward"),
        backward=lambda module: build(module, "backward"),
    )


def inline_regions(captured: fx.GraphModule) -> None:
    """Inline each `torch.compiler.nested_compile_region`, so that no pattern is cut at its edge."""
    graph = captured.graph
    for call in graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        if not all(user.target is operator.getitem for user in call.users):
            continue
        reference, _, *inputs = call.args
        body = attribute(reference)
        inline_regions(body)
        with graph.inserting_before(call):
            outputs, _ = edit.inline(graph, body, inputs)
        edit.replace_items(call, outputs)
        edit.erase_unused([reference])
        captured.recompile()


def _preserve_ops(
    captured: fx.GraphModule, dialect: Dialect, stand_ins: StandIns, layers: Sequence[fx.GraphModule]
) -> None:
    names = {packet_name(op) for op in dialect.preserved_ops}
    for module in dict.fromkeys([*graph_modules_in(captured), *layers]):
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method") and op_name(node).partition(".")[0] in names:
                function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
                node.op, node.target = "call_function", _unopened(function, stand_ins)
                module.recompile()


def _unopened(function: Callable[..., Any], stand_ins: StandIns) -> Callable[..., Any]:
    def unopened(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        if not all(map(aot.is_plain, tensors)) or aot.needs_gradient(tensors):
            return function(*args, **kwargs)
        with stand_ins.catching():
            return function(*args, **kwargs)

    return unopened


def _open_floats(captured: fx.Graph) -> dict[int, torch.SymFloat]:
    """Return by position the floats that Dynamo passes as tensors. Lowering forgets which float each was."""
    inputs = enumerate(captured.find_nodes(op="placeholder"))
    items = [(position, value_of(user)) for position, node in inputs for user in node.users if user.target == "item"]
    return {at: value for at, value in items if isinstance(value, torch.SymFloat) and fakes.hint(value) is not None}


def _mark_backward(graph: fx.Graph, forward_outputs: int) -> None:
    """Mark the nodes of a joint graph that only the backward pass needs."""
    forward = set(nodes_in(graph.output_node().args[0][:forward_outputs]))  # type: ignore[index]
    for node in reversed(graph.nodes):
        acts_in_forward = node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward") and node.is_impure()
        if node in forward or (node.op == "call_function" and acts_in_forward):
            forward.update(node.all_input_nodes)
        elif node.op == "call_function":
            node.meta[BACKWARD] = True
