"""Giving each step of a plan a graph of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import edit, op_name
from fxgraft.graph.sizes import Sizes
from fxgraft.graph.source import where
from fxgraft.graph.values import is_number, value_of
from fxgraft.lower.decompose import splice
from fxgraft.observer import Block, Reason
from fxgraft.offload.kinds import Kind
from fxgraft.offload.planner import Plan, Planner, Rejections
from fxgraft.offload.strategies import Step
from fxgraft.offload.support import Support, is_size


@dataclass
class Cutout:
    """A cutout is a step's block, with the nodes of the planned graph that the block takes and returns."""

    step: Step
    block: Block
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def cut_out(planner: Planner, plan: Plan, failures: Rejections) -> list[Cutout]:
    """Return each step's cutout. It repeats the views and constants that it reads, so no result aliases an input."""
    kinds, placed = planner.kinds, {node for step in plan.steps for node in step.nodes}

    def is_remade(node: fx.Node, in_torch: bool) -> bool:
        kind = kinds.get(node, Kind.SIZE)
        if kind is Kind.ITEM:
            return is_remade(node.all_input_nodes[0], in_torch)
        return kind is Kind.CONSTANT or (kind is Kind.SIZE and in_torch) or (kind is Kind.VIEW and node not in placed)

    def add_with_items(region: edit.Region, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            region.add(node)
            add_with_items(region, [user for user in node.users if kinds.get(user) is Kind.ITEM])

    regions = [edit.Region(functools.partial(is_remade, in_torch=step.owner is None)) for step in plan.steps]
    for step, region in zip(plan.steps, regions, strict=True):
        add_with_items(region, step.nodes)
    rest = edit.Region(functools.partial(is_remade, in_torch=True))
    for source in itertools.chain(planner.module.graph.output_node().all_input_nodes, *(r.inputs for r in regions)):
        rest.need(source)
    cutouts = []
    for step, region in zip(plan.steps, regions, strict=True):
        inputs, outputs = list(region.inputs), [node for node in region.nodes if node in rest.inputs]
        causes = tuple(Reason(op_name(node), why, where(node)) for node, why in _whys(planner, plan, step, failures))
        graph = functools.partial(edit.extract, region.nodes, inputs, outputs)
        block = Block(step.owner.delegate if step.owner else None, graph, planner.ops(step), causes)
        if step.owner is not None and not step.owner.bodies.keys().isdisjoint(region.nodes):
            inputs = _decompose(block.graph, [*inputs, *region.nodes], step.owner, planner.sizes)
        cutouts.append(Cutout(step, block, inputs, outputs))
    return cutouts


def _whys(planner: Planner, plan: Plan, step: Step, failures: Rejections) -> list[tuple[fx.Node, str]]:
    """Return why each call of a step stays in PyTorch, or else why an earlier delegate failed to compile it."""
    if step.owner is None:
        return [(node, planner.why_left(node, plan.rejections)) for node in step.nodes]
    nodes = set(step.nodes)
    return [(node, why) for (node, _), why in failures.items() if node in nodes]


def _decompose(module: fx.GraphModule, originals: list[fx.Node], support: Support, sizes: Sizes) -> list[fx.Node]:
    """Decompose the calls that the delegate takes only in parts. Return the block's inputs, with any new sizes."""
    graph = module.graph
    pairs = list(zip(originals, graph.nodes, strict=False))
    inputs = {copy: original for original, copy in pairs if copy.op == "placeholder"}
    for node, copy in pairs:
        if copy not in inputs and node in support.bodies:
            splice(copy, support.bodies[node], made_for=node)
    for node in reversed(list(filter(is_size, graph.nodes))):
        if node.users:
            node.replace_all_uses_with(_size_input(graph, inputs, sizes.node(value_of(node))))
        graph.erase_node(node)
    for unused in [node for node in inputs if not node.users]:
        graph.erase_node(unused)
    return [inputs[node] for node in graph.nodes if node.op == "placeholder"]


def _size_input(graph: fx.Graph, inputs: dict[fx.Node, fx.Node], source: Any) -> Any:
    if not isinstance(source, fx.Node):
        return source
    for copy, original in inputs.items():
        if is_number(original) and fakes.to_sympy(value_of(original)) == fakes.to_sympy(value_of(source)):
            return copy
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        copy = graph.placeholder(f"arg{len(inputs)}")
    copy.meta["val"] = value_of(source)
    inputs[copy] = source
    return copy
