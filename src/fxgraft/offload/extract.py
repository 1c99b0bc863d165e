"""Giving each step of a plan a graph of its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from fxgraft.offload.planner import Plan, Planner, Refusals
from fxgraft.offload.strategies import Step
from fxgraft.offload.support import Support


@dataclass
class Cutout:
    """A step's block, and the nodes of the planned graph that the block takes and gives."""

    step: Step
    block: Block
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def cut_out(planner: Planner, plan: Plan, failures: Refusals) -> list[Cutout]:
    placed = {node for step in plan.steps for node in step.nodes}
    regions = [_Region(planner.kinds, placed, step.owner is not None) for step in plan.steps]
    rest = _Region(planner.kinds, placed, False)
    for step, region in zip(plan.steps, regions, strict=True):
        for node in step.nodes:
            region.add(node)
        for source in region.inputs:
            rest.need(source)
    for source in planner.module.graph.output_node().all_input_nodes:
        rest.need(source)
    cutouts = []
    for step, region in zip(plan.steps, regions, strict=True):
        inputs, outputs = list(region.inputs), [node for node in region.nodes if node in rest.inputs]
        causes = tuple(_causes(planner, plan, step, failures))
        graph = functools.partial(edit.extract, region.nodes, inputs, outputs)
        block = Block(step.owner.delegate if step.owner else None, graph, planner.ops(step), causes)
        if step.owner is not None and not step.owner.bodies.keys().isdisjoint(region.nodes):
            inputs = _opened(block.graph, [*inputs, *region.nodes], step.owner, planner.sizes)
        cutouts.append(Cutout(step, block, inputs, outputs))
    return cutouts


def _causes(planner: Planner, plan: Plan, step: Step, failures: Refusals) -> Iterator[Reason]:
    if step.owner is None:
        for node in step.nodes:
            yield Reason(op_name(node), planner.why_left(node, plan.refusals), where(node))
    elif failures:
        nodes = set(step.nodes)
        yield from (Reason(op_name(node), why, where(node)) for (node, _), why in failures.items() if node in nodes)


@dataclass
class _Region:
    """Placed calls, with the views and constants that they read. So no result is a view of something outside."""

    kinds: dict[fx.Node, Kind]
    placed: set[fx.Node]
    takes_sizes: bool
    nodes: dict[fx.Node, None] = field(default_factory=dict)
    inputs: dict[fx.Node, None] = field(default_factory=dict)

    def add(self, node: fx.Node) -> None:
        for source in node.all_input_nodes:
            self.need(source)
        self.nodes[node] = None
        if node in self.placed or self.kinds[node] is Kind.ITEM:
            for user in node.users:
                if self.kinds.get(user) is Kind.ITEM and not self._is_remade(user):
                    self.add(user)

    def need(self, node: fx.Node) -> None:
        if node not in self.nodes and node not in self.inputs:
            if self._is_remade(node):
                self.add(node)
            else:
                self.inputs[node] = None

    def _is_remade(self, node: fx.Node) -> bool:
        kind = self.kinds.get(node, Kind.SIZE)
        if kind is Kind.ITEM:
            return self._is_remade(node.all_input_nodes[0])
        if kind is Kind.SIZE:
            return not self.takes_sizes
        return kind is Kind.CONSTANT or (kind is Kind.VIEW and node not in self.placed)


def _opened(module: fx.GraphModule, originals: list[fx.Node], support: Support, sizes: Sizes) -> list[fx.Node]:
    """Decompose what the delegate takes only so. Gives the block's inputs, with the sizes that this adds to them."""
    graph = module.graph
    pairs = list(zip(originals, graph.nodes, strict=False))
    inputs = {copy: original for original, copy in pairs if copy.op == "placeholder"}
    for node, copy in pairs:
        if copy not in inputs and node in support.bodies:
            splice(copy, support.bodies[node], made_for=node)
    for node in reversed([each for each in graph.nodes if each.op == "call_function" and is_number(each)]):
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
