"""Which nodes of a lowered graph share storage, write, or must keep their order."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from fxgraft._torch import effects, operators
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import rng
from fxgraft.graph.names import called_op
from fxgraft.graph.queries import arguments
from fxgraft.graph.source import ORIGIN

_HOLDS_COLLECTIVE = "fxgraft_holds_collective"


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose storage this one's result shares: the base of a view, or what an in-place op returns."""
    if node.target is operator.getitem:
        source = node.args[0]
        return source if isinstance(source, fx.Node) and viewed(source) is not None else None
    if not isinstance(node.target, OpOverload):
        return None
    position = effects.aliased_argument(node.target)
    if position is None:
        return None
    base = node.args[position] if position < len(node.args) else list(arguments(node).values())[position]
    return base if isinstance(base, fx.Node) else None


def is_view(node: fx.Node) -> bool:
    """Whether the node only looks at another's storage, so that it can be made again anywhere at no cost."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return viewed(node) is not None and not written(source) and not is_ordered(source)


def root(node: fx.Node) -> fx.Node:
    """The node that made the storage which this one's result lives in."""
    while (base := viewed(node)) is not None:
        node = base
    return node


def aliases(node: fx.Node) -> list[fx.Node]:
    """The node, and all that is viewed from it."""
    found = [node]
    for each in found:
        found.extend(user for user in each.users if viewed(user) is each)
    return found


def written(node: fx.Node) -> list[fx.Node]:
    """The arguments that a node writes in place."""
    if not isinstance(node.target, OpOverload) or not operators.schema_of(node.target).is_mutable:
        return []
    bound = arguments(node)
    found: list[fx.Node] = []
    fx.node.map_arg([bound[each.name] for each in operators.written_arguments(node.target)], found.append)
    return found


def is_random(node: fx.Node) -> bool:
    """Whether the node draws random numbers."""
    op = called_op(node)
    return rng.is_random(op) and not (isinstance(op, OpOverload) and rng.is_switched_off(arguments(node)))


def may_draw(node: fx.Node) -> bool:
    """Whether the node draws random numbers, or is the model's own call of a custom op that could."""
    return is_random(node) or (rng.is_opaque(called_op(node)) and ORIGIN not in node.meta)


def may_differ_from_twin(node: fx.Node) -> bool:
    """Whether an equal call could give another result. Any custom op may have a generator or a counter of its own."""
    return is_random(node) or (is_custom(node) and ORIGIN not in node.meta)


def keeps_random_state(node: fx.Node) -> bool:
    """Whether the node saves or restores the generator, so that a checkpoint draws the same numbers twice."""
    return not isinstance(node.target, OpOverload) and rng.is_random(node.target)


def must_draw_outside_compiler(node: fx.Node) -> bool:
    """Whether the node is a draw that Inductor could not trace again or, as a custom op, would reorder or drop."""
    return keeps_random_state(node) or (is_custom(node) and is_random(node))


def is_ordered(node: fx.Node) -> bool:
    """Whether the node is a collective or has a declared effect. Such nodes keep their order among themselves."""
    return effects.is_ordered(node.target) or holds_collective(node)


def inherit_collectives(replaced: Iterable[fx.Node], added: Iterable[fx.Node]) -> None:
    """Note that any custom op which takes the place of a collective may hold it now."""
    if any(effects.is_collective(node.target) or holds_collective(node) for node in replaced):
        for node in filter(is_custom, added):
            node.meta[_HOLDS_COLLECTIVE] = True


def holds_collective(node: fx.Node) -> bool:
    return _HOLDS_COLLECTIVE in node.meta


def is_custom(node: fx.Node) -> bool:
    """Whether the node calls an op that is not torch's own, and so may do more than its schema says."""
    return operators.is_custom(called_op(node))


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def has_effect(node: fx.Node) -> bool:
    """Whether anything but its result shows that the node ran, or when."""
    return node.op == "call_function" and (is_ordered(node) or is_random(node) or node.is_impure(impure_random=False))


def written_roots(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose storage some call writes."""
    return {root(each) for node in graph.nodes for each in written(node)}


def returned_roots(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose storage the caller gets."""
    return set(map(root, graph.output_node().all_input_nodes))
