"""Moving the calls of `fg.prepare` functions out of a graph, with the ops that lead to them from the weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxgraft.graph import edit, effects
from fxgraft.graph.codegen import PythonCode
from fxgraft.graph.identity import identify
from fxgraft.graph.meta import PREPARED
from fxgraft.graph.traits import aten
from fxgraft.graph.values import value_of
from fxgraft.graph.weights import weight_ancestors
from fxgraft.ops.prepare import PREPARE, Preparation, ResultLayout, preparation_at


@dataclass(frozen=True)
class Recipe:
    """Computes prepared tensors from weights. Equal recipes share their results, whichever graph they are from."""

    structure: str
    preparations: tuple[Preparation, ...]
    run: Callable[..., Any] = field(compare=False)
    is_tuned: bool = False
    """Whether kernel choice has asked for it, and not a rule of the user's."""


@dataclass(frozen=True)
class Hoisted:
    """Says how to make some inputs of a graph: by `recipe`, from the inputs at the positions `weights`."""

    recipe: Recipe
    weights: tuple[int, ...]


def hoist_preparations(module: fx.GraphModule, is_tuned: bool = False) -> list[Hoisted]:
    """Make each result of a preparation an input of the graph, after its own and in the order returned."""
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=PREPARE)
    if not calls:
        return []
    inputs = graph.find_nodes(op="placeholder")
    positions, written = {node: at for at, node in enumerate(inputs)}, effects.written_roots(graph)
    last, hoisted = inputs[-1], []
    recipes: dict[Hashable, Recipe] = {}
    for call in reversed(calls):  # So that one which only feeds another goes with that.
        nodes = weight_ancestors(call) if call.users else None
        if nodes is None or not written.isdisjoint(node for node in nodes if node.op == "placeholder"):
            continue
        weights, steps = (
            [node for node in nodes if node in positions],
            [node for node in nodes if node not in positions],
        )
        if not written.isdisjoint(steps[:-1]):
            continue
        recipe = _recipe(edit.extract(steps, weights, [call]), recipes, is_tuned)
        hoisted.append(Hoisted(recipe, tuple(positions[node] for node in weights)))
        results = []
        for value in value_of(call):
            results.append(last := add_input(last, value))
        with graph.inserting_before(call):
            for item in [item for item in call.users if item in written or call in written]:
                results[item.args[1]] = edit.call(call, aten.clone.default, results[item.args[1]])
        edit.replace_items(call, results)
        edit.erase_unused(steps[:-1])
    return hoisted


def add_input(last: fx.Node, value: Any) -> fx.Node:
    """Add a placeholder for a prepared tensor after the last one."""
    with last.graph.inserting_after(last):
        node = last.graph.placeholder("prepared")
    node.target, node.meta["val"], node.meta[PREPARED] = node.name, value, True
    return node


def _recipe(module: fx.GraphModule, known: dict[Hashable, Recipe], is_tuned: bool) -> Recipe:
    """Return the recipe that runs `module`, in which a preparation is named by a position of this process's."""
    calls = module.graph.find_nodes(op="call_function", target=PREPARE)
    preparations = tuple(preparation_at(call.args[2]) for call in calls)
    for call in calls:
        call.update_arg(2, 0)
    key = identify(module).key, preparations
    if key not in known:
        for call, preparation in zip(calls, preparations, strict=True):
            call.target = _Step(preparation, [ResultLayout.of(value) for value in value_of(call)])
            call.args = call.args[:1]
        known[key] = Recipe(*key, PythonCode.of(module), is_tuned)
    return known[key]


@dataclass(eq=False)
class _Step:
    """Runs a preparation in a recipe's code."""

    preparation: Preparation
    layouts: list[ResultLayout]
    __name__ = "prepare"

    def __call__(self, tensors: list[Any]) -> list[Any]:
        return self.preparation(tensors, self.layouts)
