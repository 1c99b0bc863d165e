"""What must hold, beyond equal ops, for a site to be replaced."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import edit, effects, op_name
from fxgraft.graph.meta import BACKWARD, NEEDS_GRADIENT
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.values import dtype_name, value_of
from fxgraft.graph.weights import weight_ancestors
from fxgraft.ops.prepare import PREPARE
from fxgraft.rewrite.compare import Miss
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.site import Site
from fxgraft.rewrite.terms import Term, holds, seen_through

_DROP_IT = '. If training does not need that output, leave it out, as by fg.compile(model, drop_in_training=["logits"])'


def check_precision(nodes: Sequence[fx.Node], ends: Sequence[Any]) -> None:
    """Raise `Miss` if the site rounds to a dtype coarser than any that it takes or gives."""
    known = {end.dtype for end in ends if isinstance(end, torch.Tensor) and end.is_floating_point()}
    for node in nodes:
        dtype = getattr(value_of(node), "dtype", None)
        if dtype is not None and dtype.is_floating_point and not any(holds(dtype, end_dtype) for end_dtype in known):
            raise Miss(node, f"it rounds to {dtype_name(dtype)}, which is coarser than its inputs and results")


def check_draws(pairs: Sequence[tuple[Term, Term]]) -> None:
    """Raise `Miss` unless random ops pair one to one. Any other two equal ops are one value."""
    draws = [(own, theirs) for own, theirs in pairs if effects.is_random(theirs.node)]
    if draws and not len(draws) == len({own for own, _ in draws}) == len({theirs for _, theirs in draws}):
        raise Miss(draws[0][1].node, "it draws random numbers more or less often than the pattern")


def check_site(site: Site, index: GraphIndex) -> None:
    inside, outputs = set(site.nodes), set(site.outputs)
    for node in site.nodes:
        if is_outside(node) and not effects.is_view(node):
            raise Miss(node, f"its {op_name(node)} is kept outside the pieces by `split_at`")
        if _is_lost(node, inside, outputs):
            reader = next((user for user in node.users if user not in inside and _needs_values(user)), None)
            if reader is not None or node in site.arguments:
                how = "returned" if reader and reader.op == "output" else f"used by {op_name(reader or node)}"
                reason = f"the result of its {op_name(_producer(node))} is also {how}, outside the site"
                raise Miss(node, reason + (_DROP_IT if how == "returned" and NEEDS_GRADIENT in node.meta else ""))
        readers = (user for source in (node, *node.users) for user in source.users)
        if effects.is_random(node) and any(BACKWARD in user.meta for user in readers):
            raise Miss(node, "the backward pass needs the random numbers that it draws")
    old_and_new = (*site.nodes, *site.replacement.graph.nodes)
    if any(fakes.depends_on_data(value_of(node)) and "unbacked_bindings" in node.meta for node in old_and_new):
        raise Miss(site.nodes[-1], "it makes a size that depends on data")
    _check_prepared(site)
    position, moved = placement(site)
    _check_between(site, index, position, moved)


def _check_prepared(site: Site) -> None:
    """Refuse a site where an `fg.prepare` function would be given more than weights and constants."""
    graph = site.replacement.graph
    for call in graph.find_nodes(op="call_function", target=PREPARE):
        read = edit.ancestors(call)
        given = [
            node for own, node in zip(graph.find_nodes(op="placeholder"), site.arguments, strict=True) if own in read
        ]
        if any(map(effects.has_effect, read)) or any(weight_ancestors(node) is None for node in given):
            raise Miss(site.nodes[-1], f"an argument of {call.args[1]} does not come from weights alone", Miss.DECLINED)


def _is_lost(node: fx.Node, inside: set[fx.Node], outputs: set[fx.Node]) -> bool:
    """Return whether the replacement neither gives the node's value nor leaves it to be had for next to nothing."""
    while node in inside and node not in outputs:
        source = seen_through(node) or effects.viewed(node)
        if source is None:
            values = map(value_of, node.all_input_nodes)
            return any(isinstance(value, (torch.Tensor, tuple, list)) for value in values) or effects.is_random(node)
        node = source
    return False


def _producer(node: fx.Node) -> fx.Node:
    while (source := node.args[0] if node.target is operator.getitem else seen_through(node)) is not None:
        node = source  # type: ignore[assignment]
    return node


def _needs_values(user: fx.Node) -> bool:
    if BACKWARD in user.meta or user.target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int):
        return False
    return bool(user.users) or user.is_impure()


def placement(site: Site) -> tuple[fx.Node, list[fx.Node]]:
    """Return the node to put the replacement before, and the nodes that must move ahead of it.

    That is the site's last node, unless one of its outputs is used sooner.
    """
    inside = site.private_nodes()
    readers = [user for node in site.outputs for user in effects.forward_users(node) if user not in inside]
    position = min([site.nodes[-1], *readers])
    moved: set[fx.Node] = set()
    pending = list(site.arguments)
    while pending:
        node = pending.pop()
        if node in site.outputs:
            reason = "one of its inputs is computed from one of its outputs, so replacing it would make a cycle"
            raise Miss(node, reason)
        if node >= position and node not in moved:
            moved.add(node)
            pending.extend(node.all_input_nodes)
    return position, sorted(moved)


def _check_between(site: Site, index: GraphIndex, position: fx.Node, moved: Sequence[fx.Node]) -> None:
    """Raise `Miss` if running the site's ops at one point would change what they read, or the order of effects."""
    inside = set(site.nodes)
    has_effects = any(map(effects.has_effect, (*site.nodes, *moved)))
    if blocker := next(filter(effects.has_effect, moved), None):
        raise Miss(blocker, f"one of its inputs comes from {op_name(blocker)}, which cannot run sooner")
    read = {effects.root(source) for node in (*site.nodes, *moved) for source in (node, *node.all_input_nodes)}
    for writer in index.writers(after=site.nodes[0], before=site.nodes[-1]):
        if writer not in inside and any(effects.root(target) in read for target in effects.written(writer)):
            raise Miss(writer, f"{op_name(writer)} writes to one of its values in between")
    if has_effects:
        node = min(position, *filter(effects.has_effect, site.nodes))
        while node is not site.nodes[-1]:
            node = node.next
            if node not in inside and (effects.is_ordered(node) or effects.is_random(node)):
                raise Miss(node, f"{op_name(node)} runs in between, and their order must stay")
