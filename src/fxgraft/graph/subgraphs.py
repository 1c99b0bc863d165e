"""The branches and loop bodies under a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from fxgraft.graph.values import attribute


def inner_modules(graph: fx.Graph, where: Callable[[fx.Node], bool] = bool) -> list[fx.GraphModule]:
    """Return the modules under a graph, at any depth, that are named by the `get_attr` nodes which pass `where`."""
    named = map(attribute, filter(where, graph.find_nodes(op="get_attr")))
    modules = dict.fromkeys(module for module in named if isinstance(module, fx.GraphModule))
    return [inner for module in modules for inner in (module, *inner_modules(module.graph, where))]


def all_nodes(graph: fx.Graph) -> list[fx.Node]:
    return [*graph.nodes, *(node for module in inner_modules(graph) for node in module.graph.nodes)]


def wiring(graph: fx.Graph) -> list[Any]:
    """Return objects of which one is another after any edit: FX makes new argument tuples whenever they change."""
    nodes = all_nodes(graph)
    return [part for node in nodes for part in (node, node.target, node.args, node.kwargs, node.meta.get("val"))]


def graph_modules_in(module: nn.Module) -> list[fx.GraphModule]:
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]


def graphs_to_edit(module: fx.GraphModule) -> Iterator[fx.Graph]:
    """Yield the module's graph and those under it. The code of each inner one is written again afterwards."""
    for child in graph_modules_in(module):
        yield child.graph
        if child is not module:
            child.recompile()
