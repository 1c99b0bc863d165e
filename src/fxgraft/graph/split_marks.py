"""The nodes that stay outside compiled pieces.

The backend marks them in the captured graph and cuts only after the last pass. Every node that a marked call lowers to
inherits the mark, and the whole model goes through AOTAutograd at once, so that writes, aliasing, autocast and
gradients that span a cut need no special care.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import fx

from fxgraft.graph import OpSet, meta


def mark(nodes: Iterable[fx.Node], ops: OpSet | None = None) -> None:
    """Mark the nodes; or those of them that call one of `ops`."""
    for node in nodes:
        if ops is None or ops.matches(node):
            meta.set_custom(node, meta.OUTSIDE)


def is_outside(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module") and meta.has_custom(node, meta.OUTSIDE)


def runs_between(graph: fx.Graph, outside: Callable[[fx.Node], bool] = is_outside) -> list[list[fx.Node]]:
    """Return the graph's calls and constants, in the runs that `outside` nodes leave."""
    runs: list[list[fx.Node]] = [[]]
    for node in graph.nodes:
        if outside(node):
            runs.append([])
        elif node.op not in ("placeholder", "output"):
            runs[-1].append(node)
    return [run for run in runs if run]
