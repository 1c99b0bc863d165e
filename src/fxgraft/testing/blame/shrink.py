"""Cutting a failing graph down to the few ops that still fail."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxgraft.graph import edit
from fxgraft.graph.values import value_of
from fxgraft.testing.trials.evaluate import ancestors, evaluate, safe_to_write
from fxgraft.testing.values.randomness import seeded

_SECONDS = 60
"""Each try may be a compile, so the search ends with what it has by then."""


def narrow(graph: fx.Graph, fails: Callable[[Sequence[fx.Node]], bool]) -> list[fx.Node]:
    """Bisect for a short run of the graph's calls for which `fails` holds, as it does for all of them."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    deadline = time.monotonic() + _SECONDS

    def still_fails(run: Sequence[fx.Node]) -> bool:
        return any(node.op != "get_attr" for node in run) and fails(_whole_tuples(run))

    for keep in (lambda run, count: run[:count], lambda run, count: run[-count:]):
        passing, failing = 0, len(nodes)
        while failing - passing > 1 and time.monotonic() < deadline:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if still_fails(keep(nodes, middle)) else (middle, failing)
        nodes = keep(nodes, failing)
    cone = sorted(ancestors(nodes[-1:]) & {*nodes})
    return _whole_tuples(cone if len(cone) < len(nodes) and still_fails(cone) else nodes)


def _whole_tuples(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Extend the nodes until only tensors and numbers cross the cut."""
    found = list(nodes)
    for node in found:
        more = [source for source in node.all_input_nodes if _is_tuple(source) or source.op == "get_attr"]
        more += list(node.users) if _is_tuple(node) else []
        found.extend(other for other in more if other not in found and other.op not in ("placeholder", "output"))
    return sorted(found)


def _is_tuple(node: fx.Node) -> bool:
    return isinstance(value_of(node), (tuple, list))


def cut_out(nodes: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Return the nodes as a module, and the nodes that feed it."""
    inputs, outputs = edit.boundary(nodes)
    return edit.extract(nodes, inputs, [node for node in outputs if node.op != "get_attr"]), inputs


def values_of(nodes: Sequence[fx.Node], graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    with seeded(0):
        return evaluate(graph, safe_to_write(graph, inputs), nodes)
