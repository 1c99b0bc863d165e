"""Keeping each call that may draw random numbers from being merged, dropped, or recomputed with other numbers.

AOTAutograd merges equal calls unless they are in a short list of ATen ops, and drops any unused call. Under a
checkpoint it restores the generator only for ops with the tag, and most custom ops that draw have none.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft._torch import fakes, operators
from fxgraft.graph import edit, effects, rng, traits
from fxgraft.graph.meta import BACKWARD, IN_OWN_BACKWARD
from fxgraft.graph.subgraphs import graph_modules_in
from fxgraft.graph.values import value_of
from fxgraft.ops import op

_CALL_NUMBER = "fxgraft_call_number"
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


@op("fxgraft::keep_alive", tags=torch.Tag.nondeterministic_seeded)
def keep_alive(results: list[torch.Tensor]) -> None:
    """Do nothing, but count as a draw with a side effect, so that the calls that gave `results` are not dead code."""


fx.node.has_side_effect(keep_alive.overload)


def keep_unused_draws(captured: fx.GraphModule) -> None:
    """Give a user to each unused call of a custom op that may draw, as it still moves the generator on."""
    for module in graph_modules_in(captured):
        unused: set[fx.Node] = set()
        for node in reversed(module.graph.nodes):
            tensors = fakes.tree_leaves(value_of(node))
            is_new = all(type(tensor) is fakes.FakeTensor and not fakes.was_written(tensor) for tensor in tensors)
            if node.op == "output" or not (tensors and is_new and unused.issuperset(node.users)):
                continue
            if not any(map(_is_custom_and_may_draw, operators.overloads_of(node.target))):
                unused.add(node)
                continue
            with module.graph.inserting_before(node.next):
                module.graph.call_function(_keep_results, (node,))
            module.recompile()


def _is_custom_and_may_draw(overload: Any) -> bool:
    return traits.is_custom(overload) and (rng.is_random(overload) or rng.is_opaque(overload))


def _keep_results(results: Any) -> None:
    with torch.no_grad():
        keep_alive(fakes.tree_leaves(results))


@contextmanager
def calls_made_distinct(joint: fx.GraphModule) -> Iterator[None]:
    """Make each custom or random call differ from all others, for a block of common subexpression elimination.

    So too the forward of a replacement with its own backward, lest what that computes again is saved after all.
    """
    for number, node in enumerate(joint.graph.nodes):
        is_recomputed = IN_OWN_BACKWARD in node.meta and BACKWARD not in node.meta and node.op == "call_function"
        if effects.may_differ_from_twin(node) or is_recomputed:
            node.update_kwarg(_CALL_NUMBER, number)
    yield
    for node in joint.graph.nodes:
        if _CALL_NUMBER in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != _CALL_NUMBER}


def save_draws(joint: fx.Graph) -> None:
    """Have the partitioner save the result of each call that may draw, unless a checkpoint restores its generator."""
    for node in filter(effects.may_draw, joint.nodes):
        is_replayed = rng.is_tagged(node.target) and node.meta.get("recompute") in _RECOMPUTED
        if BACKWARD not in node.meta and (node.target is keep_alive.overload or not is_replayed):
            _save(node)


def _save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for user in node.users:
        if user.target is operator.getitem:
            _save(user)


def drop_forward_draws(backward: fx.Graph) -> None:
    """Erase the unused copies of the forward pass's draws, which the partitioner leaves in the backward graph."""
    for node in reversed(backward.nodes):
        is_idle = node.op == "call_function" and not node.users and BACKWARD not in node.meta
        if is_idle and (effects.is_random(node) or not effects.has_effect(node)):
            backward.erase_node(node)


def describe_replayed_draws(graph: fx.Graph) -> None:
    """Give a fake value to the calls by which a checkpoint draws the same numbers twice. The partitioner gives none."""
    for node in filter(effects.keeps_random_state, graph.nodes):
        if value_of(node) is not None:
            continue
        if node.target is torch.ops.higher_order.run_and_save_rng_state:
            items = {user.args[1]: value_of(user) for user in node.users}
            node.meta["val"] = items.get(0), items.get(1)
        else:
            edit.infer(node)
