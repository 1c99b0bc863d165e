"""Telling a fault from rounding that flips a discrete choice, such as that of an expert by `topk`.

The original graph is run again, and each choice in it is made from the numbers that the other side chose from. Those
numbers, and all that follows from the choices, must then agree as closely as any other result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import edit
from fxgraft.graph.values import value_of
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.evaluate import may_communicate, outputs_of
from fxgraft.testing.trials.trial import Subject, Trial
from fxgraft.testing.values.float64 import if_possible
from fxgraft.testing.values.tolerance import Tolerance

aten = torch.ops.aten

_STEP_FUNCTIONS = (aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign)

Build = Callable[[fx.GraphModule, Sequence[Any]], Subject]
Operand = tuple[str, int]
"""The name of a call that chooses, and which of its input nodes it chooses from."""


def agrees_given_choices(trial: Trial, fault: Fault, tolerance: Tolerance, build: Build | None = None) -> bool:
    """Return whether flipped choices explain the fault. `build` makes compiled code like `trial.after` from a graph."""
    other = trial.after if build is None else trial.before
    assert isinstance(other, fx.GraphModule)
    operands = sorted(_operands(trial.before.graph).items() & _operands(other.graph).items(), key=str)
    if fault.measure is None or not operands or may_communicate(trial.before.graph):
        return False
    with if_possible():
        before, after = (_showing(module, [operand for operand, _ in operands]) for module in (trial.before, other))
        subject = after if build is None else build(after, trial.inputs)
        shown, count = trial.run(subject), len(outputs_of(other.graph))
        chosen_from = shown[count : count + len(operands)]
        del shown[count : count + len(operands)]
        faulty = trial.run(trial.after)
        faulty[fault.index] = fault.values[0]
        if any(tolerance.judge("", got, want).fault for got, want in zip(shown, faulty, strict=True)):
            return False  # It is not the run that went wrong.
        _impose(before, dict(zip((operand for operand, _ in operands), chosen_from, strict=True)))
        forced = Trial(before, subject, trial.inputs)
        forced.run(before)  # A trial finds no fault where this raises.
        return forced.fault(tolerance) is None
    return False


def _operands(graph: fx.Graph) -> dict[Operand, Any]:
    """Return the computed floats that a call turns into integers, truth values or steps, each with that call's op."""
    return {
        (node.name, position): node.target
        for node in filter(_is_choice, graph.nodes)
        for position, source in enumerate(node.all_input_nodes)
        if source.op == "call_function" and _is_float(value_of(source))
    }


def _is_choice(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    results = [leaf for leaf in fakes.tree_leaves(value_of(node)) if isinstance(leaf, Tensor) and not leaf.is_complex()]
    return node.target.overloadpacket in _STEP_FUNCTIONS or not all(map(_is_float, results))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _showing(module: fx.GraphModule, operands: Sequence[Operand]) -> fx.GraphModule:
    """Return a copy of the graph that returns the operands too."""
    module = edit.working_copy(module.graph)
    graph, shown = module.graph, []
    by_name = {node.name: node for node in graph.nodes}
    for name, position in operands:
        with graph.inserting_before(choice := by_name[name]):
            shown.append(edit.call(choice, aten.clone.default, choice.all_input_nodes[position]))
    graph.output_node().args = ((*outputs_of(graph), *shown),)
    module.recompile()
    return module


def _impose(module: fx.GraphModule, values: dict[Operand, Tensor]) -> None:
    """Have each choice read the given value in its operand's place."""
    by_name = {node.name: node for node in module.graph.nodes}
    for (name, position), value in values.items():
        choice, attribute = by_name[name], f"imposed_{name}_{position}"
        module.register_buffer(attribute, value)
        with module.graph.inserting_before(choice):
            choice.replace_input_with(choice.all_input_nodes[position], module.graph.get_attr(attribute))
