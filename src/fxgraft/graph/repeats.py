"""Where a run of nodes repeats itself.

This only proposes cuts. Whether two layers really are equal is for `graph.identity` to say, so a poor guess here costs
time and never a wrong result.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import op_name
from fxgraft.graph.outline import is_free
from fxgraft.graph.values import value_of

_PERIODS_TRIED = 24
_LEAST_SHARE = 0.04
"""Repeats that spare less of the whole graph than this are not worth more pieces."""
_HEAVY = ("mm", "matmul", "linear", "conv", "attention", "einsum")


def is_heavy(node: fx.Node) -> bool:
    """Return whether a compiler leaves the node to a library or a custom kernel, and so fuses nothing across it."""
    if node.op not in ("call_function", "call_method"):
        return False
    namespace, found, name = op_name(node).partition("::")
    return bool(found) and (namespace not in ("aten", "prims") or any(word in name for word in _HEAVY))


def find_layers(nodes: Sequence[fx.Node], total: int, skip: Callable[[fx.Node], bool]) -> list[list[list[fx.Node]]]:
    """Return the stacks of layers among neighbouring nodes of a graph of `total` nodes. A stack is a list of layers.

    A layer holds a heavy op and feeds the next one. Layers are cut where the least data crosses. Nodes to `skip` do
    not count in the comparison and are left out of the result.
    """
    kept = [node for node in nodes if not skip(node)]
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(_token(node), len(numbers)) for node in kept])
    finder = _Finder(kept, tokens, total * len(kept) / max(len(nodes), 1) * _LEAST_SHARE)
    return [[kept[start:stop] for start, stop in itertools.pairwise(cuts)] for cuts in finder.stacks(0, len(kept))]


def _token(node: fx.Node) -> Hashable:
    return node.op == "get_attr" or op_name(node), _outline(value_of(node)), len(node.args)


def _outline(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(map(fakes.hint, value.shape))
    return tuple(map(_outline, value)) if isinstance(value, (list, tuple)) else None


class _Finder:
    def __init__(self, nodes: list[fx.Node], tokens: np.ndarray, least: float) -> None:
        self._nodes, self._tokens, self._least = nodes, tokens, least
        self._heavy = np.cumsum([0, *map(is_heavy, nodes)])
        self._crossing = self._data_crossing()

    def stacks(self, low: int, high: int) -> list[list[int]]:
        """Return the cuts of each stack between two positions."""
        runs = [run for period in self._periods(low, high) for run in self._runs(low, high, period)]
        for start, stop, period in sorted(runs, key=lambda run: (-((run[1] - run[0]) // run[2] - 1) * run[2], run[2])):
            cuts = self._cuts(start, stop, period)
            if self._are_layers(cuts):
                return [*self.stacks(low, cuts[0]), cuts, *self.stacks(cuts[-1], high)]
        return []

    def _periods(self, low: int, high: int) -> list[int]:
        """Return the likely lengths of a layer: the distances from a node to the next few like it."""
        places: dict[int, list[int]] = {}
        for position, token in enumerate(self._tokens[low:high].tolist()):
            places.setdefault(token, []).append(position)
        votes: Counter[int] = Counter()
        for positions in places.values():
            for step in range(1, 9):
                votes.update(later - earlier for earlier, later in zip(positions, positions[step:], strict=False))
        return [period for period, _ in votes.most_common(_PERIODS_TRIED)]

    def _runs(self, low: int, high: int, period: int) -> list[tuple[int, int, int]]:
        """Return the stretches that repeat with this period at least twice."""
        same = self._tokens[low : high - period] == self._tokens[low + period : high]
        edges = (np.flatnonzero(np.diff(np.concatenate([[0], same, [0]]))) + low).tolist()
        stretches = zip(edges[::2], edges[1::2], strict=True)
        return [(start, stop + period, period) for start, stop in stretches if stop - start >= max(period, self._least)]

    def _cuts(self, start: int, stop: int, period: int) -> list[int]:
        def cost(first: int) -> tuple[float, int]:
            count = (stop - first) // period
            # A layer that is left out is compiled again, which a cut with half the data makes up for in a deep stack.
            lost = (stop - start) // period - count
            return self._crossing[first + period] * (1 + lost * max(1, 8 / count)), first

        first = min(range(start, min(start + period, stop - 2 * period + 1)), key=cost)
        return list(range(first, stop + 1, period))

    def _are_layers(self, cuts: list[int]) -> bool:
        if self._heavy[cuts[1]] == self._heavy[cuts[0]]:
            return False
        first = set(self._nodes[cuts[0] : cuts[1]])
        members = set(self._nodes)
        return any(source in first for node in self._nodes[cuts[1] : cuts[2]] for source in _sources(node, members))

    def _data_crossing(self) -> np.ndarray:
        """Return, for a cut before each node, how many elements are made before it and read after it."""
        positions = {node: position for position, node in enumerate(self._nodes)}
        last: dict[fx.Node, int] = {}
        for node, position in positions.items():
            last.update(dict.fromkeys(_sources(node, positions), position))
        changes = np.zeros(len(positions) + 2)
        for node, position in last.items():
            value = value_of(node)
            size = math.prod(fakes.hint(n) or 0 for n in value.shape) if isinstance(value, torch.Tensor) else 1
            weight = 1e12 if isinstance(value, (list, tuple)) else size or 1
            changes[positions[node] + 1] += weight
            changes[position + 1] -= weight
        return np.cumsum(changes)


def _sources(node: fx.Node, members: dict[fx.Node, int] | set[fx.Node]) -> set[fx.Node]:
    """Return the members that a node reads, directly or through views and sizes."""
    found: set[fx.Node] = set()
    for source in node.all_input_nodes:
        if source in members:
            found.add(source)
        elif is_free(source):
            found |= _sources(source, members)
    return found
