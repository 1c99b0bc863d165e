"""Graphs as lines of text, and what a pass changed in one."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Container, Iterator
from typing import Any

from torch import fx

from fxgraft.graph import op_name
from fxgraft.graph.values import describe, value_of
from fxgraft.report.data import ReportData

_MOST_LINES = 60


def title_of(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return "getitem"
    return op_name(node).removeprefix("aten::").removesuffix(".default")


def result_of(node: fx.Node) -> str:
    value = value_of(node)
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(describe, value))})"
    return "" if value is None else describe(value)


def arguments_of(node: fx.Node, constants_only: bool = False) -> list[str]:
    def shown(value: Any) -> bool:
        sources: list[fx.Node] = []
        fx.node.map_arg(value, sources.append)
        return not (constants_only and sources)

    named = [f"{name}={value!r}" for name, value in node.kwargs.items() if shown(value)]
    return [*(repr(arg) for arg in node.args if shown(arg)), *named]


def lines_of(module: fx.GraphModule) -> list[str]:
    """Return a line for each call, and one for the outputs."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    returns = [f"return {node.args[0]!r}" for node in module.graph.find_nodes(op="output")]
    return [*map(_line, calls), *returns]


def changes(report: ReportData, skip: Container[str] = ()) -> Iterator[tuple[str, int, list[str]]]:
    """Yield the name of each pass that changed a graph, the graph's number, and the start of a unified diff."""
    for number, record in enumerate(report.graphs, 1):
        for name, after in record.after.items():
            before = record.before[name]
            is_forwards = record.role == "backward" and any(
                other.before.get(name) is before for other in report.graphs if other.role == "forward"
            )
            if after is not before and not is_forwards and name not in skip:
                diff = list(difflib.unified_diff(lines_of(before), lines_of(after), n=2, lineterm=""))[2:]
                if diff:
                    yield name, number, shortened(diff)


def shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + ([f"... and {more} more lines"] if more > 0 else [])


def _line(node: fx.Node) -> str:
    result = result_of(node)
    return f"{node.name}{f': {result}' if result else ''} = {op_name(node)}({', '.join(arguments_of(node))})"
