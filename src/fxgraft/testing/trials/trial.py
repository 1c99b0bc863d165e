"""A graph and what took its place, on the same real inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.capture import isolation
from fxgraft.errors import headline, is_out_of_memory
from fxgraft.graph import called_op, effects
from fxgraft.graph.subgraphs import all_nodes
from fxgraft.graph.traits import can_be_preserved
from fxgraft.report.records import Measure
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.evaluate import Auditor, call, evaluate, may_communicate, safe_to_write
from fxgraft.testing.values.float64 import Widened, if_possible, widen
from fxgraft.testing.values.randomness import SEEDS, seeded, within_chance
from fxgraft.testing.values.tensors import aliases, copies, layout_of, same_bytes, storage_key, whole
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized

Subject = fx.GraphModule | Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Trial:
    before: fx.GraphModule
    after: Subject
    """A graph, or compiled code."""
    inputs: Sequence[Any]
    aliasing: bool = False
    """Whether the outputs must also share storage as before."""

    def fault(self, tolerance: Tolerance) -> Fault | None:
        """Return what `after` gets wrong. Inputs on which `before` cannot run prove nothing."""
        expected = None
        with if_possible():
            expected = self.run(self.before)
        if expected is None:
            return None
        auditor = Auditor(excused={called_op(node) for node in self.before.graph.nodes if node.op == "call_function"})
        try:
            actual = self.run(self.after, auditor)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return auditor.fault or Fault(f"it raised {headline(isolation.cause_of(error))}")
        if auditor.fault is not None:
            return auditor.fault
        if len(actual) != len(expected):
            counts = (len(values) - len(self.inputs) for values in (actual, expected))
            return Fault("it has {} results, not {}".format(*counts), Measure("the results"))
        return self._difference(actual, expected, tolerance) or self._new_alias(actual, expected)

    def run(self, subject: Subject, auditor: Auditor | None = None, seed: int = 0) -> list[Any]:
        """Return the outputs, followed by the inputs as they are afterwards."""
        with seeded(seed):
            if isinstance(subject, fx.GraphModule):
                inputs = safe_to_write(subject.graph, self.inputs)
                return self._with_inputs(evaluate(subject.graph, inputs, caller=auditor), inputs)
            inputs = copies(self.inputs)
            with fakes.as_lowered():
                return self._with_inputs(fakes.tree_leaves(subject(*inputs)), inputs)

    def _with_inputs(self, outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
        """Let go of the copies that were neither written nor returned, which are most of a model's weights."""
        returned = set(map(storage_key, outputs))

        def afterwards(copy: Any, original: Any) -> Any:
            if copy is original or storage_key(copy) in returned | {None}:
                return copy
            return (
                original
                if layout_of(copy) == layout_of(original) and same_bytes(whole(copy), whole(original))
                else copy
            )

        return [*outputs, *map(afterwards, inputs, self.inputs)]

    def results(self, subject: Subject, inputs: Sequence[Any]) -> dict[str, Any]:
        """Return the outputs on other inputs, and those of the inputs that were written, by name."""
        values = self.on(inputs).run(subject)
        outputs = len(values) - len(inputs)
        given = [None] * outputs + list(inputs)
        return {_path(at, outputs): value for at, value in enumerate(values) if value is not given[at]}

    def on(self, inputs: Sequence[Any]) -> Trial:
        return replace(self, inputs=inputs)

    def _difference(self, actual: list[Any], expected: list[Any], tolerance: Tolerance) -> Fault | None:
        precise = functools.cache(self.precise)
        if may_communicate(self.before.graph):
            precise()  # Every process makes the same calls, whatever its own values need.
        draws = functools.cache(lambda: [self.run(self.before, seed=seed) for seed in SEEDS])
        outputs = len(expected) - len(self.inputs)
        defined = Uninitialized(
            lambda: expected if may_communicate(self.before.graph) else self.run(self.before), tolerance
        )
        for at, (got, want) in enumerate(zip(actual, expected, strict=True)):
            measure = defined.judge(at, _path(at, outputs), got, want, lambda at=at: (exact := precise()) and exact[at])  # type: ignore[misc]
            if measure.fault and not (self._draws_otherwise() and within_chance(got, [d[at] for d in draws()])):
                return Fault(str(measure), measure, index=at, values=(got, want))
        return None

    def _new_alias(self, actual: list[Any], expected: list[Any]) -> Fault | None:
        if not self.aliasing or aliases(enumerate(actual)) == aliases(enumerate(expected)):
            return None
        return Fault("its results share memory with one another or with its inputs, unlike before", aliased=True)

    def precise(self) -> list[Any] | None:
        """Return what `run` gives for `before` in float64, if it runs so."""
        with if_possible(), seeded(0):
            inputs = safe_to_write(self.before.graph, self.inputs)
            with Widened():
                outputs = evaluate(self.before.graph, inputs, caller=_call_wide)
            return self._with_inputs(outputs, inputs)
        return None

    def agrees_in_float64(self, tolerance: Tolerance) -> bool | None:
        """Return whether two graphs mean the same, rounding and kernels aside; None if that cannot be told."""
        assert isinstance(self.after, fx.GraphModule)
        expected, actual = self.precise(), replace(self, before=self.after).precise()
        if expected is None or actual is None or len(expected) != len(actual) or self._draws_otherwise():
            return None
        for got, want, like in zip(actual, expected, self.run(self.before), strict=True):
            pair = [value.to(like.dtype) if isinstance(value, Tensor) else value for value in (got, want)]
            if got is not want and tolerance.judge("", pair[0], pair[1], lambda want=want: want).fault:  # type: ignore[misc]
                return False
        return True

    def _draws_otherwise(self) -> bool:
        """Return whether the two may use the same random numbers in different places."""
        own = _random_ops(self.before)
        is_same = isinstance(self.after, fx.GraphModule) and _random_ops(self.after) == own
        return bool(own) and not is_same and not may_communicate(self.before.graph)


def _path(at: int, outputs: int) -> str:
    if at >= outputs:
        return f"input {at - outputs} afterwards"
    return "the result" if outputs == 1 else f"result {at}"


def _call_wide(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Widen a composite op's weights first, as it is opened before and may print a warning about their dtype."""
    is_composite = isinstance(node.target, OpOverload) and can_be_preserved(node.target)
    return call(node, fakes.tree_map(widen, args) if is_composite else args, kwargs)


def _random_ops(module: fx.GraphModule) -> list[Any]:
    return [node.target for node in all_nodes(module.graph) if node.op == "call_function" and effects.is_random(node)]
