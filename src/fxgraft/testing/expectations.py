"""The ops that must, or must not, be there after the last pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from fxgraft.graph import OpSet, op_name
from fxgraft.graph.names import OpName
from fxgraft.rewrite import Pattern, Rule

Expected = OpName | Iterable[OpName] | Mapping[OpName, int]


class Expectations:
    """These are the ops to expect and forbid. A name that is no op raises at once, before anything is compiled."""

    def __init__(self, expect: Expected, forbid: OpName | Iterable[OpName], offloaded: bool = False) -> None:
        self._place = "in the offloaded blocks" if offloaded else "in the graph after the last pass"
        self._there = self._place if offloaded else "after the last pass"
        counts = expect.items() if isinstance(expect, Mapping) else [(op, None) for op in _listed(expect)]
        self._expect = [(op, _op_set(op), count) for op, count in counts]
        self._forbid = [(op, _op_set(op)) for op in _listed(forbid)]
        for op, _, count in self._expect:
            if count is not None and (not isinstance(count, int) or count < 0):
                raise ValueError(f"expect gives {op_name(op)} the count {count!r}, which is no number of calls")

    def judge(self, nodes: Sequence[fx.Node]) -> tuple[list[OpName], list[OpName], list[str]]:
        """Return the ops that are missing, those that are forbidden and there, and a sentence for each failure."""
        missing, forbidden, failures = [], [], []
        for op, ops, count in self._expect:
            seen = sum(map(ops.matches, nodes))
            if not seen and count != 0:
                missing.append(op)
                failures.append(f"{op_name(op)} was expected, but is not {self._place}")
            elif count is not None and seen != count:
                failures.append(f"{op_name(op)} was expected {_times(count)}, but is there {_times(seen)}")
        for op, ops in self._forbid:
            if seen := sum(map(ops.matches, nodes)):
                forbidden.append(op)
                failures.append(f"{op_name(op)} is forbidden, but is there {_times(seen)} {self._there}")
        return missing, forbidden, failures


def _op_set(op: OpName) -> OpSet:
    if isinstance(op, (Rule, Pattern)):
        raise TypeError(f"expect and forbid name ops, not {op!r}: a rule's sites are in report.matches")
    return OpSet(op)


def _listed(ops: Any) -> list[OpName]:
    return [ops] if isinstance(ops, str) or callable(ops) else list(ops)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
