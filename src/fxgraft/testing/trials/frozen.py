"""Copies of a graph that later stages go on editing."""

from __future__ import annotations

from typing import Any

from torch import fx, nn

from fxgraft._torch import aot, fakes
from fxgraft.graph import edit
from fxgraft.graph.values import attribute


def freeze(graph: fx.Graph) -> fx.GraphModule:
    """A copy with the same nodes in the same order, and the same names. Fake values and weights are shared."""
    copy, owner = fx.Graph(), nn.Module()
    nodes: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        nodes[node] = edit.copy_node(node, copy, owner, nodes.__getitem__)
        nodes[node].name = node.name
    for name, child in list(owner.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(owner, name, aot.working_copy(child))
    return fakes.lazy_module(owner, copy)


def inner_modules(graph: fx.Graph) -> list[fx.GraphModule]:
    """The branches and loop bodies under a graph, at any depth."""
    named = dict.fromkeys(each for each in map(attribute, graph.find_nodes(op="get_attr")) if _is_graph(each))
    return [each for module in named for each in (module, *inner_modules(module.graph))]


def all_nodes(graph: fx.Graph) -> list[fx.Node]:
    return [node for each in (graph, *(module.graph for module in inner_modules(graph))) for node in each.nodes]


def wiring(graph: fx.Graph) -> list[Any]:
    """Differs after any edit, since FX gives a node new argument tuples whenever they change."""
    return [
        each for node in all_nodes(graph) for each in (node, node.target, node.args, node.kwargs, node.meta.get("val"))
    ]


def _is_graph(value: Any) -> bool:
    return isinstance(value, fx.GraphModule)
