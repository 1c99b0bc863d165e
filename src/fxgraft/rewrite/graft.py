"""Putting a replacement in a site's place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import edit, effects
from fxgraft.graph.meta import BACKWARD, FOR_PARTITIONER
from fxgraft.graph.outline import is_free
from fxgraft.graph.values import offset_of, strides, value_of
from fxgraft.rewrite.graph_index import GraphIndex, is_live
from fxgraft.rewrite.site import Site
from fxgraft.rewrite.soundness import placement
from fxgraft.rewrite.terms import seen_through


def graft(site: Site, index: GraphIndex, meta: Mapping[str, Any], track_storage: bool) -> None:
    """Replace a site. With `track_storage`, fake values go on showing what aliases, which Inductor relies on."""
    graph, last = index.graph, site.outputs[0]
    position, moved = placement(site)
    inputs = site.inputs
    for node in moved:
        position.prepend(node)
    inherited = edit.provenance(last, *FOR_PARTITIONER)
    with graph.inserting_before(position):
        outputs, added = site.emit(graph, site.arguments, {**inherited, **meta})
    effects.inherit_collectives(site.nodes, added)
    for node in added if track_storage else ():
        if node.op == "call_function":
            edit.infer(node)
    inside = site.private_nodes()
    for old, new in zip(site.outputs, outputs, strict=True):
        for user in [user for user in old.users if user not in inside and user > new]:
            user.replace_input_with(old, new)
        index.changed(new)
        lies_elsewhere = len({(strides(value), offset_of(value)) for value in map(value_of, (old, new))}) > 1
        for view in sorted(effects.aliases(new)[1:]) if track_storage or lies_elsewhere else ():
            edit.infer(view)
    if any(BACKWARD in user.meta for node in inside for user in node.users):
        _feed_backward(site, inside, outputs, position)
    for number in site.floats:
        fakes.specialise(number)
    unread = [user for node in site.nodes for user in node.users if not user.users and not user.is_impure()]
    edit.erase_unused([*site.nodes, *unread, *added])
    for node in reversed([*filter(is_live, site.nodes)]):
        if node.users and not effects.forward_users(node):
            node.meta[BACKWARD] = True
    _erase_leftovers(inputs)
    index.added(filter(is_live, added))


def _feed_backward(site: Site, inside: set[fx.Node], outputs: list[fx.Node], position: fx.Node) -> None:
    """Start what the backward keeps of the site from the new outputs, so that what led to those runs once."""
    replaced = dict(zip(site.outputs, outputs, strict=True))
    later: set[fx.Node] = set()
    pending = [user for old in replaced for user in old.users]
    while pending:
        node = pending.pop()
        if node not in later and (node in inside or node < position):
            later.add(node)
            pending.extend(node.users)
    if any(effects.has_effect(node) or (node not in inside and BACKWARD not in node.meta) for node in later):
        return
    for node in sorted(later):
        if node < position:
            position.prepend(node)
        for old in replaced.keys() & node.all_input_nodes:
            node.replace_input_with(old, replaced[old])


def _erase_leftovers(nodes: list[fx.Node]) -> None:
    """Erase the constants, sizes and views that only the site read."""
    while nodes:
        node = nodes.pop()
        scalar = getattr(value_of(node), "ndim", None) == 0 and not node.is_impure()
        if is_live(node) and not node.users and (is_free(node) or seen_through(node) or scalar):
            nodes.extend(node.all_input_nodes)
            node.graph.erase_node(node)
