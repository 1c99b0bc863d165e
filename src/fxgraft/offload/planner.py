"""Deciding where each call of one graph runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import fx

from fxgraft._torch.graph_modules import EXPORT_GUARDS
from fxgraft.graph import OpSet, edit
from fxgraft.graph.meta import FROM_BASE
from fxgraft.graph.sizes import Sizes
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.traits import SIZE_QUERIES
from fxgraft.graph.values import value_of
from fxgraft.lower.constants import fold_constants
from fxgraft.lower.tidy import drop_idle
from fxgraft.observer import Delegate
from fxgraft.offload.kinds import Kind, counts_as_compute, is_declared, is_store, kind_of
from fxgraft.offload.order import Needs, needs_of
from fxgraft.offload.strategies import Owner, Step, Strategy, from_the_end, in_order, reordered
from fxgraft.offload.support import KeptOps, Support, why_no_delegate
from fxgraft.offload.writes import separate_arithmetic

Rejections = dict[tuple[fx.Node, Support], str]
"""Why a call is not given to a delegate that supports it."""
_Problem = tuple[Needs, Mapping[fx.Node, Owner]]


@dataclass
class Plan:
    steps: list[Step]
    rejections: Rejections


class Planner:
    """A planner gives each call an owner and a step. It works on `module`, a tidied copy of the graph."""

    def __init__(self, module: fx.GraphModule, delegates: Iterable[Delegate], keep_in_torch: OpSet) -> None:
        self.module = edit.working_copy(module)
        graph = self.module.graph
        self._kept = KeptOps(keep_in_torch)
        for guards in graph.find_nodes(op="call_module", target=EXPORT_GUARDS):
            graph.erase_node(guards)
        self.sizes = Sizes(graph)
        self._supports = [Support(delegate, self._kept, self.sizes) for delegate in delegates]
        self._obstacle = functools.cache(functools.partial(why_no_delegate, kept=self._kept, sizes=self.sizes))
        self.kinds = {node: kind_of(node) for node in graph.nodes}
        self._declared = all(itertools.starmap(is_declared, self.kinds.items()))
        if self._declared:
            self._tidy()
            self.kinds = {node: kind_of(node) for node in graph.nodes}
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

    def plan(self, strategy_name: str, failures: Rejections, min_block_size: int) -> Plan:
        early, late = self._of_kind(Kind.VIEW), self._of_kind(Kind.CHECK, Kind.WRITE) - self._compute
        start = self._problem(failures)

        def arranged(strategy: Strategy) -> Plan:
            return self._arranged(strategy, start, dict(failures), min_block_size)

        fast = arranged(functools.partial(in_order, early=early, late=late))
        if strategy_name == "fast":
            return fast
        forward = [
            functools.partial(reordered, torch_first=first, compute=self._compute, least=min_block_size)
            for first in (True, False)
        ]
        best = min([fast, *map(arranged, forward)], key=self._rank)
        if len(best.rejections) == len(failures):
            return best
        # Some block was too small. Its calls may fit an earlier block, and without it two others may join.
        strategies = [*forward, *(functools.partial(from_the_end, strategy) for strategy in forward)]
        best = min([best, *map(arranged, strategies[2:])], key=self._rank)
        rest = self._problem(best.rejections)
        joined = [self._arranged(strategy, rest, dict(best.rejections), min_block_size) for strategy in strategies]
        return min([best, *joined], key=self._rank)

    def _rank(self, plan: Plan) -> tuple[int, int, int]:
        """Return a key that is least for the plan that offloads the most ops, in the fewest blocks."""
        offloaded = [step for step in plan.steps if step.owner is not None]
        return -sum(map(self.ops, offloaded)), len(offloaded), len(plan.steps)

    def _problem(self, rejections: Rejections) -> _Problem:
        owners = self._owners(rejections)
        return needs_of(self.kinds, owners, self._declared), owners

    def _arranged(self, strategy: Strategy, start: _Problem, rejections: Rejections, least: int) -> Plan:
        """Apply a strategy, and offer each block that is too small for one delegate to the next."""
        steps: list[Step] = []
        at_start = len(rejections)
        for support in self._supports:
            steps = strategy(*(start if len(rejections) == at_start else self._problem(rejections)))
            last = support is self._supports[-1]
            for step in steps:
                if step.owner is not None and (last or step.owner is support) and self.ops(step) < least:
                    size = f"{self.ops(step)} of the {least} compute ops that min_block_size asks for"
                    why = f"its block is too small for {step.owner.name}, with {size}"
                    rejections.update({(node, step.owner): why for node in step.nodes})
                    step.owner = None
        runs = itertools.groupby(steps, lambda step: step.owner)
        merged = [Step(owner, sorted(node for step in run for node in step.nodes)) for owner, run in runs]
        return Plan(merged, rejections)

    def _owners(self, rejections: Rejections) -> dict[fx.Node, Owner]:
        """Return the calls' owners. A view has one, PyTorch, only if a delegate that reads it cannot make it."""
        owners: dict[fx.Node, Owner] = {}
        readers: dict[fx.Node, set[Support]] = {}
        for node, kind in reversed(self.kinds.items()):
            if kind is Kind.COMPUTE:
                owner = owners[node] = self._first_taker(node, rejections)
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

    def _first_taker(self, node: fx.Node, rejections: Rejections) -> Owner:
        if self._obstacle(node) is None:
            for support in self._supports:
                if (node, support) not in rejections and support.takes(node):
                    return support
        return None

    def _of_kind(self, *kinds: Kind) -> set[fx.Node]:
        return {node for node, kind in self.kinds.items() if kind in kinds}

    def has_taker(self, node: fx.Node) -> bool:
        return self._first_taker(node, {}) is not None

    def ops(self, step: Step) -> int:
        return len(self._compute.intersection(step.nodes))

    def why_left(self, node: fx.Node, rejections: Rejections) -> str:
        kind = self.kinds[node]
        if kind is Kind.CHECK:
            return "it is an assertion"
        if kind is Kind.WRITE and not is_outside(node):
            return "it writes in place"
        return self._obstacle(node) or "; ".join(
            rejections.get((node, support)) or support.why_not(node)
            for support in self._supports
            if (node, support) in rejections or not support.takes(node)
        )

    def breaks_full(self, node: fx.Node) -> bool:
        """Return whether a call left in PyTorch is more than a store, an assertion or a view that is handed on."""
        kind = self.kinds[node]
        if kind is Kind.VIEW:
            return not self.has_taker(node)
        return kind is not Kind.CHECK and not (kind is Kind.WRITE and is_store(node))
