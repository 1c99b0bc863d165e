"""The split alone, for a captured or a lowered graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch import fx

from fxgraft._torch import fakes, graph_modules
from fxgraft._torch.graph_modules import CONTEXTS, SET_GRAD_MODE
from fxgraft.graph import OpSet, captured, op_name, traits
from fxgraft.graph.names import OpName
from fxgraft.graph.outline import is_free, outline
from fxgraft.graph.split_marks import runs_between
from fxgraft.graph.values import attribute, value_of

_RESHAPES_IN_PLACE = {f"aten::{name}_" for name in ("t", "transpose", "squeeze", "unsqueeze", "resize", "as_strided")}


def split_graph(graph_module: fx.GraphModule, at: OpName | Iterable[OpName]) -> fx.GraphModule:
    """Return a module that calls the ops `at` itself, and a child for each run of nodes between them.

    Each child stands alone: it opens and closes its own autocast and grad modes, takes no `torch.Size` or tuple, and
    makes its own views of storage that is written. `graph_module` is left as it was.

    >>> split = fg.split_graph(torch.fx.symbolic_trace(lambda x: x.cos().sin() + 1), at=torch.sin)
    >>> [name for name, child in split.named_children()]
    ['piece_0', 'piece_1']
    """
    ops = OpSet(at)
    graph = fx.Graph()
    graph.output(graph.graph_copy(graph_module.graph, {}))
    module = fx.GraphModule(graph_module, graph)
    outside = {node for node in graph.nodes if ops.matches(node)}
    free = _unpack_sizes(graph) | _written_views(graph)
    outside |= _close_modes_at(graph, outside)

    def is_loose(node: fx.Node) -> bool:
        return node not in outside and (node in free or is_free(node))

    runs = runs_between(graph, outside.__contains__)
    # A run that only opens and closes modes is left to the outer module.
    work = [run for run in runs if not all(is_loose(node) or _sets_mode(node) for node in run)]
    outer = outline(module, work, is_loose)
    for call in outer.graph.find_nodes(op="call_module"):
        if isinstance(child := attribute(call), fx.GraphModule):  # With its code written, as a user expects it.
            setattr(outer, call.target, fx.GraphModule(child, child.graph))
    graph_modules.call_like(outer, graph_module)
    return outer


def _sets_mode(node: fx.Node) -> bool:
    return node.target is SET_GRAD_MODE or node.target in CONTEXTS or node.target in CONTEXTS.values()


def _unpack_sizes(graph: fx.Graph) -> set[fx.Node]:
    """Have each `torch.Size` built from plain numbers, which can cross a cut. Return the nodes that build them."""
    builders = set()
    for node in list(graph.nodes):
        size = value_of(node)
        if not isinstance(size, torch.Size) or node.op == "placeholder":
            continue
        users = list(node.users)
        with graph.inserting_before(node.next):
            items = [graph.call_function(operator.getitem, (node, dim)) for dim in range(len(size))]
            builder = graph.call_function(torch.Size, (items,))
        for added, value in zip((*items, builder), (*size, size), strict=True):
            added.meta["example_value"] = value
        for user in users:
            user.replace_input_with(node, builder)
        builders.add(builder)
    return builders


def _written_views(graph: fx.Graph) -> set[fx.Node]:
    """Return the views, in a captured graph, of storage that is written."""
    views: set[fx.Node] = set()
    if any(op_name(node) in _RESHAPES_IN_PLACE for node in graph.nodes):
        return views  # A view that is made again later could differ from the first.
    for node in graph.nodes:
        may_view = any(map(traits.is_view, captured.overloads_called(node)))
        if not (may_view or node.target in (operator.getitem, getattr)) or not node.all_input_nodes:
            continue
        source = node.all_input_nodes[0]
        base, parts = value_of(source), fakes.tree_leaves(value_of(node))
        if (source in views and isinstance(base, (tuple, list))) or (
            isinstance(base, torch.Tensor) and parts and all(_is_written_view(part, base) for part in parts)
        ):
            views.add(node)
    return views


def _is_written_view(view: object, base: torch.Tensor) -> bool:
    return (
        isinstance(view, torch.Tensor)
        and fakes.storage_of(view) == fakes.storage_of(base)
        and view.requires_grad == base.requires_grad
        and fakes.was_written(base)
    )


def _close_modes_at(graph: fx.Graph, cuts: set[fx.Node]) -> set[fx.Node]:
    """Close and reopen every mode before and after each cut. Return the new nodes that belong with the cuts."""
    blocks: dict[fx.Node, fx.Node] = {}  # Each open `with` block: its first opener, and its latest.
    grad: list[bool] = []  # The grad mode at the start, and now. Dynamo records only changes.
    around: set[fx.Node] = set()

    def close() -> list[fx.Node]:
        added = [graph.call_function(CONTEXTS[opener.target], (opener,)) for opener in reversed(blocks.values())]
        return added + ([graph.call_function(SET_GRAD_MODE, (grad[0],))] if grad and grad[0] != grad[1] else [])

    def reopen() -> list[fx.Node]:
        blocks.update({first: graph.node_copy(first) for first in blocks})
        added = list(blocks.values())
        return added + ([graph.call_function(SET_GRAD_MODE, (grad[1],))] if grad and grad[0] != grad[1] else [])

    for node in list(graph.nodes):
        if node.target in CONTEXTS:
            blocks[node] = node
        elif node.target in CONTEXTS.values():
            node.args = (blocks.pop(node.all_input_nodes[0]),)
        elif node.target is SET_GRAD_MODE:
            grad[:] = [grad[0] if grad else not node.args[0], bool(node.args[0])]
        elif node in cuts:
            with graph.inserting_before(node):
                close()
                around.update(reopen())
            with graph.inserting_before(node.next):
                around.update(close())
                reopen()
    return around
