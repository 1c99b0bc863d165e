"""Which nodes of a lowered graph share storage, write, or must keep their order."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from fxgraft._torch import operators, wrappers
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import rng, traits
from fxgraft.graph.meta import BACKWARD, HOLDS_COLLECTIVE, ORIGIN
from fxgraft.graph.names import called_op
from fxgraft.graph.queries import arguments
from fxgraft.graph.values import nodes_in


def viewed(node: fx.Node) -> fx.Node | None:
    """Return the node whose storage this one's result shares: the base of a view, or what an in-place op returns."""
    if node.target is operator.getitem:
        source = node.args[0]
        return source if isinstance(source, fx.Node) and viewed(source) is not None else None
    if not isinstance(node.target, OpOverload):
        return None
    position = traits.aliased_argument(node.target)
    if position is None:
        return None
    base = node.args[position] if position < len(node.args) else list(arguments(node).values())[position]
    return base if isinstance(base, fx.Node) else None


def is_view(node: fx.Node) -> bool:
    """Return whether the node only looks at another's storage, so that it can be made again anywhere at no cost."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return viewed(node) is not None and traits.is_view(source.target) and not holds_collective(source)


def root(node: fx.Node) -> fx.Node:
    """Return the node that made the storage which this one's result lives in."""
    while (base := viewed(node)) is not None:
        node = base
    return node


def aliases(node: fx.Node) -> list[fx.Node]:
    """Return the node, and all that is viewed from it."""
    found = [node]
    for alias in found:
        found.extend(user for user in alias.users if viewed(user) is alias)
    return found


def written(node: fx.Node) -> list[fx.Node]:
    """Return the arguments that a node writes in place."""
    if not isinstance(node.target, OpOverload) or not operators.schema_of(node.target).is_mutable:
        return []
    bound = arguments(node)
    return nodes_in([bound[argument.name] for argument in operators.written_arguments(node.target)])


def wraps_write(node: fx.Node) -> bool:
    """Return whether the node is the functional wrapper of an op that may mutate."""
    return wrappers.has_functional_writes(node) and isinstance(node.args[0], OpOverload)


def is_wrapped_write(node: fx.Node) -> bool:
    """Return whether the node is a functional wrapper that is given some tensor to copy and mutate."""
    return wraps_write(node) and bool(wrappers.bases(node))


def is_random(node: fx.Node) -> bool:
    """Return whether the node draws random numbers."""
    op = called_op(node)
    return rng.is_random(op) and not (isinstance(op, OpOverload) and rng.is_switched_off(arguments(node)))


def may_draw(node: fx.Node) -> bool:
    """Return whether the node draws random numbers, or is the model's own call of a custom op that could."""
    return is_random(node) or (rng.is_opaque(called_op(node)) and ORIGIN not in node.meta)


def may_differ_from_twin(node: fx.Node) -> bool:
    """Return whether an equal call could give another result. A custom op may have a generator or counter."""
    return is_random(node) or (is_custom(node) and ORIGIN not in node.meta)


def keeps_random_state(node: fx.Node) -> bool:
    """Return whether the node saves or restores the generator, so that a checkpoint draws the same numbers twice."""
    return not isinstance(node.target, OpOverload) and rng.is_random(node.target)


def must_draw_outside_compiler(node: fx.Node) -> bool:
    """Return whether the node is a draw that Inductor cannot trace again or, as a custom op, would reorder or drop."""
    return keeps_random_state(node) or (is_custom(node) and is_random(node))


def is_ordered(node: fx.Node) -> bool:
    """Return whether the node is a collective or has a declared effect, and so keeps its order among those."""
    return traits.is_ordered(node.target) or holds_collective(node)


def inherit_collectives(replaced: Iterable[fx.Node], added: Iterable[fx.Node]) -> None:
    """Note that any custom op which takes the place of a collective may hold it now."""
    if any(traits.is_collective(node.target) or holds_collective(node) for node in replaced):
        for node in filter(is_custom, added):
            node.meta[HOLDS_COLLECTIVE] = True


def holds_collective(node: fx.Node) -> bool:
    return HOLDS_COLLECTIVE in node.meta


def is_custom(node: fx.Node) -> bool:
    """Return whether the node calls an op that is not torch's own, and so may do more than its schema says."""
    return traits.is_custom(called_op(node))


def forward_users(node: fx.Node) -> list[fx.Node]:
    """Return the node's users, less those that only the backward pass needs."""
    return [user for user in node.users if BACKWARD not in user.meta]


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def has_effect(node: fx.Node) -> bool:
    """Return whether anything but its result shows that the node ran, or when."""
    return node.op == "call_function" and (is_ordered(node) or is_random(node) or node.is_impure(impure_random=False))


def written_roots(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose storage some call writes."""
    return {root(target) for node in graph.nodes for target in written(node)}


def returned_roots(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose storage the caller gets."""
    return set(map(root, graph.output_node().all_input_nodes))
