"""Edits that keep each node's fake value and provenance up to date."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxgraft._torch import fakes
from fxgraft.graph import effects
from fxgraft.graph.source import PROVENANCE
from fxgraft.graph.values import attribute, value_of


def provenance(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in PROVENANCE if key in node.meta}


def call(like: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call at the graph's insertion point, as if it came from the same source as `like`."""
    node = like.graph.call_function(op, args, kwargs)
    node.meta.update(provenance(like))
    infer(node)
    return node


def infer(node: fx.Node) -> None:
    """Work out a call's fake value from those of its arguments."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), _argument)
    with fakes.running_fake(fakes.mode_of(fakes.tree_leaves((args, kwargs)))):
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _argument(node: fx.Node) -> Any:
    value = value_of(node)
    return attribute(node) if value is None and node.op == "get_attr" else value


def copy_node(node: fx.Node, graph: fx.Graph, owner: nn.Module | None, arguments: Callable[[fx.Node], Any]) -> fx.Node:
    """Copy a node into the graph of `owner`, with the attribute that it names."""
    if node.op not in ("get_attr", "call_module"):
        return graph.node_copy(node, arguments)
    if owner is None:
        raise ValueError(f"The graph belongs to no module, so it has nowhere to keep the constant {node.target}")
    stem = str(node.target).replace(".", "_")
    held = attribute(node)
    names = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(1)))
    name = next(each for each in names if getattr(owner, each, held) is held)
    setattr(owner, name, held)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), arguments)
    copy = graph.create_node(node.op, name, args, kwargs)
    copy.meta = dict(node.meta)
    return copy


def inline(
    graph: fx.Graph, body: fx.GraphModule, inputs: Sequence[Any], meta: Mapping[str, Any] | None = None
) -> tuple[list[Any], dict[fx.Node, fx.Node]]:
    """Copy `body` to the graph's insertion point, adding `meta` to each node. Gives its outputs and the copies."""
    given = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    copies: dict[fx.Node, fx.Node] = {}

    def argument(node: fx.Node) -> Any:
        return copies[node] if node in copies else given[node]

    for node in body.graph.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = copy_node(node, graph, graph.owning_module, argument)
            copies[node].meta.update(meta or {})
    outputs = fx.node.map_arg(body.graph.output_node().args[0], argument)
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs], copies


def boundary(nodes: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What some nodes read from the rest of the graph, and those of them that the rest reads."""
    inside = set(nodes)
    inputs = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
    return list(inputs), [node for node in nodes if not inside.issuperset(node.users)]


def extract(nodes: Iterable[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.GraphModule:
    """A module that runs `nodes` in the order given, from `inputs` to a tuple of `outputs`."""
    graph, owner = fx.Graph(), nn.Module()
    copies: dict[fx.Node, fx.Node] = {}
    for position, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"arg{position}")
        copies[node].meta.update({key: node.meta[key] for key in ("val", "example_value") if key in node.meta})
    for node in nodes:
        copies[node] = copy_node(node, graph, owner, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fakes.lazy_module(owner, graph)


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erase those of `nodes` that nothing uses, directly or through the others."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users and node.op != "placeholder":
            node.graph.erase_node(node)


def merge_repeats(graph: fx.Graph) -> None:
    """In a functional graph, make one node of each set that computes the same from the same."""
    first: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and not effects.has_effect(node):
            earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
