"""Deciding where each call of one graph runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import fx

from fxgraft._torch.graph_modules import EXPORT_GUARDS
from fxgraft.graph import edit
from fxgraft.graph.meta import FROM_BASE
from fxgraft.graph.sizes import Sizes
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.traits import SIZE_QUERIES
from fxgraft.graph.values import value_of
from fxgraft.lower.constants import fold_constants
from fxgraft.lower.tidy import drop_idle
from fxgraft.offload.kinds import Kind, counts_as_compute, is_declared, is_store, kind_of
from fxgraft.offload.order import Needs, needs_of
from fxgraft.offload.strategies import Owner, Step, Strategy, from_the_end, in_order, reordered
from fxgraft.offload.support import Kept, Support, why_no_delegate
from fxgraft.offload.writes import separate_arithmetic

if TYPE_CHECKING:
    from fxgraft.offload.options import Offload

Refusals = dict[tuple[fx.Node, Support], str]
"""Why a call is not given to a delegate that supports it."""
_Problem = tuple[Needs, Mapping[fx.Node, Owner]]


@dataclass
class Plan:
    steps: list[Step]
    refusals: Refusals

    @property
    def offloaded(self) -> list[Step]:
        return [step for step in self.steps if step.owner is not None]


class Planner:
    """Works on a tidied copy of the graph, `module`."""

    def __init__(self, module: fx.GraphModule, options: Offload) -> None:
        self.module = edit.working_copy(module)
        graph = self.module.graph
        self._options, self._kept = options, Kept(options.keep_in_torch)
        for guards in graph.find_nodes(op="call_module", target=EXPORT_GUARDS):
            graph.erase_node(guards)
        self.sizes = Sizes(graph)
        self._supports = [Support(each, self._kept, self.sizes) for each in options.delegates]
        self._obstacles: dict[fx.Node, str | None] = {}
        self.kinds = {node: kind_of(node) for node in graph.nodes}
        self._declared = all(itertools.starmap(is_declared, self.kinds.items()))
        if self._declared:
            self._tidy()
            self.kinds = {node: kind_of(node) for node in graph.nodes}
        self._positions = {node: position for position, node in enumerate(self.kinds)}
        self._compute = {node for node, kind in self.kinds.items() if counts_as_compute(node, kind)}

    def _tidy(self) -> None:
        graph = self.module.graph
        for query in [node for op in SIZE_QUERIES for node in graph.find_nodes(op="call_function", target=op)]:
            if value_of(query) is not None and FROM_BASE not in query.meta and self.sizes.knows(value_of(query)):
                query.replace_all_uses_with(self.sizes.node(value_of(query)))
        if Kind.WRITE in self.kinds.values():
            separate_arithmetic(graph, self.has_taker)
        drop_idle(graph)
        fold_constants(self.module, keep=lambda node: is_outside(node) or self._kept(node))
        self.sizes.forget_erased()

    def plan(self, failures: Refusals, min_block_size: int) -> Plan:
        early, late = self._of_kind(Kind.VIEW), self._of_kind(Kind.CHECK, Kind.WRITE) - self._compute
        start = self._problem(failures)

        def arranged(strategy: Strategy) -> Plan:
            return self._arranged(strategy, start, dict(failures), min_block_size)

        fast = arranged(functools.partial(in_order, early=early, late=late))
        if self._options.strategy == "fast":
            return fast
        forward = [
            functools.partial(reordered, torch_first=first, compute=self._compute, least=min_block_size)
            for first in (True, False)
        ]
        best = min([fast, *map(arranged, forward)], key=self._rank)
        if len(best.refusals) == len(failures):
            return best
        # Some block was too small. Its calls may fit an earlier block, and without it two others may join.
        strategies = [*forward, *(functools.partial(from_the_end, strategy) for strategy in forward)]
        best = min([best, *map(arranged, strategies[2:])], key=self._rank)
        rest = self._problem(best.refusals)
        joined = [self._arranged(strategy, rest, dict(best.refusals), min_block_size) for strategy in strategies]
        return min([best, *joined], key=self._rank)

    def _rank(self, plan: Plan) -> tuple[int, int, int]:
        """The best plan offloads the most ops, and has the fewest blocks for that."""
        return -sum(map(self.ops, plan.offloaded)), len(plan.offloaded), len(plan.steps)

    def _problem(self, refusals: Refusals) -> _Problem:
        owners = self._owners(refusals)
        return needs_of(self.kinds, owners, self._declared), owners

    def _arranged(self, strategy: Strategy, start: _Problem, refusals: Refusals, least: int) -> Plan:
        """A block that is too small for one delegate is offered to the next."""
        steps: list[Step] = []
        at_start = len(refusals)
        for support in self._supports:
            steps = strategy(*(start if len(refusals) == at_start else self._problem(refusals)))
            last = support is self._supports[-1]
            for step in steps:
                if step.owner is not None and (last or step.owner is support) and self.ops(step) < least:
                    size = f"{self.ops(step)} of the {least} compute ops that min_block_size asks for"
                    why = f"its block is too small for {step.owner.name}, with {size}"
                    refusals.update({(node, step.owner): why for node in step.nodes})
                    step.owner = None
        return Plan(self._merged(steps), refusals)

    def _merged(self, steps: Iterable[Step]) -> list[Step]:
        merged: list[Step] = []
        for step in steps:
            if merged and merged[-1].owner is step.owner:
                merged[-1].nodes += step.nodes
            else:
                merged.append(step)
        for step in merged:
            step.nodes.sort(key=self._positions.__getitem__)
        return merged

    def _owners(self, refusals: Refusals) -> dict[fx.Node, Owner]:
        """The owner of each call. A view has one, PyTorch, only if a delegate that reads it cannot make it."""
        owners: dict[fx.Node, Owner] = {}
        readers: dict[fx.Node, set[Support]] = {}
        for node, kind in reversed(self.kinds.items()):
            if kind is Kind.COMPUTE:
                owner = owners[node] = self._first_taker(node, refusals)
                takers = None if owner is None else {owner}
            elif kind is Kind.VIEW or kind is Kind.ITEM:
                takers = readers.get(node)
                if kind is Kind.VIEW and takers and (self._obstacle(node) or not all(s.takes(node) for s in takers)):
                    owners[node] = takers = None
            elif kind is Kind.WRITE or kind is Kind.CHECK:
                owners[node] = takers = None
            else:
                continue
            for source in node.all_input_nodes if takers else ():
                if self.kinds[source] is not Kind.COMPUTE:
                    readers.setdefault(source, set()).update(takers or ())
        return owners

    def _first_taker(self, node: fx.Node, refusals: Refusals) -> Owner:
        if self._obstacle(node) is None:
            for each in self._supports:
                if (node, each) not in refusals and each.takes(node):
                    return each
        return None

    def _obstacle(self, node: fx.Node) -> str | None:
        if node not in self._obstacles:
            self._obstacles[node] = why_no_delegate(node, self._kept, self.sizes)
        return self._obstacles[node]

    def _of_kind(self, *kinds: Kind) -> set[fx.Node]:
        return {node for node, kind in self.kinds.items() if kind in kinds}

    def has_taker(self, node: fx.Node) -> bool:
        return self._first_taker(node, {}) is not None

    def ops(self, step: Step) -> int:
        return len(self._compute.intersection(step.nodes))

    def why_left(self, node: fx.Node, refusals: Refusals) -> str:
        kind = self.kinds[node]
        if kind is Kind.CHECK:
            return "it is an assertion"
        if kind is Kind.WRITE and not is_outside(node):
            return "it writes in place"
        return self._obstacle(node) or "; ".join(
            refusals.get((node, each)) or each.why_not(node)
            for each in self._supports
            if (node, each) in refusals or not each.takes(node)
        )

    def breaks_full(self, node: fx.Node) -> bool:
        """Whether PyTorch does more with this call than what no block can: store, assert, or hand on a view."""
        kind = self.kinds[node]
        if kind is Kind.VIEW:
            return not self.has_taker(node)
        return kind is not Kind.CHECK and not (kind is Kind.WRITE and is_store(node))
