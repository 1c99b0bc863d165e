"""Putting calls into steps, each with one owner. Steps run one after another, so no plan has a cycle."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from torch import fx

from fxgraft.offload.order import Needs
from fxgraft.offload.support import Support

Owner = Support | None
"""None is PyTorch."""


@dataclass
class Step:
    owner: Owner
    nodes: list[fx.Node] = field(default_factory=list)


Strategy = Callable[[Needs, Mapping[fx.Node, Owner]], list[Step]]


def in_order(
    needs: Needs, owners: Mapping[fx.Node, Owner], early: Collection[fx.Node], late: Collection[fx.Node]
) -> list[Step]:
    """Along the graph's own order. PyTorch's `early` and `late` calls move aside where they would cut a block."""
    steps = [Step(None)]
    current: set[fx.Node] = set()
    waiting: dict[fx.Node, None] = {}

    def add(owner: Owner, nodes: Collection[fx.Node]) -> None:
        if steps[-1].owner is not owner:
            steps.append(Step(owner))
            current.clear()
        steps[-1].nodes += nodes
        current.update(nodes)

    for node, before in needs.items():
        owner, in_block = owners[node], steps[-1].owner is not None
        waits = bool(waiting) and any(each in waiting for each in before)
        if in_block and node in late:
            waiting[node] = None
        elif in_block and node in early and not waits and current.isdisjoint(before):
            if steps[-2].owner is not None:
                steps.insert(-1, Step(None))
            steps[-2].nodes.append(node)
        else:
            if waiting and (waits or owner is None):
                add(None, waiting)
                waiting.clear()
            add(owner, [node])
    add(None, waiting)
    return [step for step in steps if step.nodes]


def reordered(
    needs: Needs, owners: Mapping[fx.Node, Owner], torch_first: bool, compute: Collection[fx.Node], least: int
) -> list[Step]:
    """Run each call as early as it can, and then put calls off where that gives a block `least` compute ops."""
    steps = _greedily(needs, owners, torch_first)
    if all(step.owner is None or _count(step.nodes, compute) >= least for step in steps):
        return steps
    followers = _turned(needs)
    place = {node: position for position, step in enumerate(steps) for node in step.nodes}
    latest: dict[Owner, Step] = {}
    for position, step in enumerate(steps):
        if step.owner is not None and (earlier := latest.get(step.owner)) is not None:
            movable: dict[fx.Node, None] = {}
            for node in reversed(earlier.nodes):
                if all(follower in movable or place[follower] >= position for follower in followers[node]):
                    movable[node] = None
            moved = dict.fromkeys(_worth_moving(list(movable), earlier, step, compute, least), position)
            earlier.nodes = [node for node in earlier.nodes if node not in moved]
            step.nodes[:0] = reversed(moved)
            place.update(moved)
        latest[step.owner] = step
    return [step for step in steps if step.nodes]


def _worth_moving(
    movable: list[fx.Node], earlier: Step, later: Step, compute: Collection[fx.Node], least: int
) -> list[fx.Node]:
    """A block that is too small gives all that it can. Another gives what it can spare, if that saves the later one."""
    spare, lacking = _count(earlier.nodes, compute) - least, least - _count(later.nodes, compute)
    if spare < 0:
        return movable
    ends = [end for end, node in enumerate(movable, start=1) if node in compute]
    return movable[: ends[lacking - 1]] if 0 < lacking <= min(spare, len(ends)) else []


def _count(nodes: Collection[fx.Node], compute: Collection[fx.Node]) -> int:
    return sum(node in compute for node in nodes)


def from_the_end(strategy: Strategy, needs: Needs, owners: Mapping[fx.Node, Owner]) -> list[Step]:
    """Apply a strategy to the graph run backwards, so that what it would do early is done late."""
    return [Step(step.owner, step.nodes[::-1]) for step in reversed(strategy(_turned(needs), owners))]


def _turned(needs: Needs) -> Needs:
    """For each call, from the last to the first, those that must follow it."""
    followers: Needs = {node: [] for node in reversed(needs)}
    for node, before in needs.items():
        for source in before:
            followers[source].append(node)
    return followers


def _greedily(needs: Needs, owners: Mapping[fx.Node, Owner], torch_first: bool) -> list[Step]:
    """Each step takes all that its owner can run by then.

    With one delegate, no schedule has fewer steps than the better of the two starts, or fewer delegate steps than the
    one that starts with PyTorch. With several, the next owner is that of the earliest call that is ready.
    """
    nodes = list(needs)
    missing = {node: len(before) for node, before in needs.items()}
    followers: dict[fx.Node, list[int]] = defaultdict(list)
    ready: dict[Owner, list[int]] = defaultdict(list)
    for position, node in enumerate(nodes):
        for each in needs[node]:
            followers[each].append(position)
        if not needs[node]:
            ready[owners[node]].append(position)
    steps: list[Step] = []
    while candidates := [owner for owner, queue in ready.items() if queue]:
        if not steps:
            candidates = [owner for owner in candidates if (owner is None) == torch_first] or candidates
        steps.append(step := Step(min(candidates, key=lambda owner: ready[owner][0])))
        while ready[step.owner]:
            step.nodes.append(node := nodes[heapq.heappop(ready[step.owner])])
            for position in followers[node]:
                missing[follower := nodes[position]] -= 1
                if not missing[follower]:
                    heapq.heappush(ready[owners[follower]], position)
    return steps
