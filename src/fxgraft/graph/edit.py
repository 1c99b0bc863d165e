"""Copying graphs and parts of them, and edits that keep each node's fake value and provenance up to date."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxgraft._torch import fakes, graph_modules
from fxgraft.graph import effects
from fxgraft.graph.meta import PROVENANCE
from fxgraft.graph.values import attribute, evaluate, value_of


def provenance(node: fx.Node, *more: str) -> dict[str, Any]:
    """Return the entries of a node's `meta` that say where it came from, and those named in `more`."""
    return {key: node.meta[key] for key in (*PROVENANCE, *more) if key in node.meta}


def call(like: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call at the graph's insertion point, as if it came from the same source as `like`."""
    node = like.graph.call_function(op, args, kwargs)
    node.meta.update(provenance(like))
    infer(node)
    return node


def infer(node: fx.Node) -> None:
    """Work out a call's fake value from those of its arguments."""
    known = {arg: value_of(arg) for arg in node.all_input_nodes if value_of(arg) is not None or arg.op != "get_attr"}
    with fakes.running_fake(fakes.mode_of(fakes.tree_leaves(list(known.values())))):
        node.meta["val"] = evaluate(node, known)


def copy_node(node: fx.Node, graph: fx.Graph, owner: nn.Module | None, arguments: Callable[[fx.Node], Any]) -> fx.Node:
    """Copy a node into the graph of `owner`, with the attribute that it names."""
    if node.op not in ("get_attr", "call_module"):
        return graph.node_copy(node, arguments)
    if owner is None:
        raise ValueError(f"The graph belongs to no module, so it has nowhere to keep the constant {node.target}")
    stem = str(node.target).replace(".", "_")
    held = attribute(node)
    names = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(1)))
    name = next(name for name in names if getattr(owner, name, held) is held)
    setattr(owner, name, held)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), arguments)
    copy = graph.create_node(node.op, name, args, kwargs)
    copy.meta = dict(node.meta)
    return copy


def inline(
    graph: fx.Graph, body: fx.GraphModule, inputs: Sequence[Any], meta: Mapping[str, Any] | None = None
) -> tuple[list[Any], dict[fx.Node, fx.Node]]:
    """Copy `body` to the graph's insertion point, adding `meta` to each node. Return its outputs and the copies."""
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


def working_copy(source: fx.GraphModule | fx.Graph) -> fx.GraphModule:
    """Return a copy to edit, with the same nodes, names and order. Fake values and weights are shared.

    The copy of a module also keeps its `meta`, its way to take and return values, and Dynamo's notes for AOTAutograd.
    """
    original, owner = (source.graph, source) if isinstance(source, fx.GraphModule) else (source, source.owning_module)
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in original.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
    module = fakes.lazy_module(nn.Module() if owner is None else owner, graph)
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(module, name, working_copy(child))
    if isinstance(source, fx.GraphModule):
        module.meta.update(source.meta)
        graph_modules.call_like(module, source)
        graph_modules.copy_dynamo_notes(module, source)
    return module


@dataclass
class Region:
    """A region collects nodes to `extract`, and the `inputs` that they read from the rest of the graph.

    A node that `is_remade`, such as a view or a constant, is never an input: it joins each region that reads it.
    """

    is_remade: Callable[[fx.Node], bool] = lambda node: False
    nodes: dict[fx.Node, None] = field(default_factory=dict)
    inputs: dict[fx.Node, None] = field(default_factory=dict)

    def add(self, node: fx.Node) -> None:
        """Add a node, which must come after those that the region has."""
        for source in node.all_input_nodes:
            self.need(source)
        self.nodes[node] = None

    def need(self, node: fx.Node) -> None:
        """Make a node's value available in the region."""
        if node not in self.nodes and self.is_remade(node):
            self.add(node)
        elif node not in self.nodes:
            self.inputs[node] = None


def boundary(nodes: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return what some nodes, in order, read from the rest of the graph, and those of them that the rest reads."""
    region = Region()
    for node in nodes:
        region.add(node)
    return list(region.inputs), [node for node in nodes if not node.users.keys() <= region.nodes.keys()]


def extract(nodes: Iterable[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.GraphModule:
    """Return a module that runs `nodes` in the order given, from `inputs` to a tuple of `outputs`."""
    graph, owner = fx.Graph(), nn.Module()
    copies: dict[fx.Node, fx.Node] = {}
    for position, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"arg{position}")
        copies[node].meta.update({key: node.meta[key] for key in ("val", "example_value") if key in node.meta})
    for node in nodes:
        copies[node] = copy_node(node, graph, owner, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fakes.lazy_module(owner, graph)


def items_of(call: fx.Node, metas: Iterable[dict[str, Any]]) -> list[fx.Node]:
    """Add a `getitem` for each result of a call, with the `meta` given for it."""
    items = []
    for position, meta in enumerate(metas):
        items.append(call.graph.call_function(operator.getitem, (call, position)))
        items[-1].meta = meta
    return items


def replace_items(call: fx.Node, results: Any) -> None:
    """Erase a call and its `getitem` nodes, and give the users of item `i` the value `results[i]`."""
    for item in list(call.users):
        item.replace_all_uses_with(results[item.args[1]])
        call.graph.erase_node(item)
    call.graph.erase_node(call)


def ancestors(node: fx.Node, within: Callable[[fx.Node], object] = bool) -> set[fx.Node]:
    """Return the node and all that it is computed from. The search ends at the first that is not `within`."""
    found, waiting = {node}, [node]
    while waiting and within(current := waiting.pop()):
        waiting += [source for source in current.all_input_nodes if source not in found]
        found.update(current.all_input_nodes)
    return found


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erase those of `nodes` that nothing uses, directly or through the others."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users and node.op != "placeholder":
            node.graph.erase_node(node)


def merge_repeats(graph: fx.Graph) -> None:
    """Merge the nodes of a functional graph that compute the same from the same."""
    first: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and not effects.has_effect(node):
            earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
