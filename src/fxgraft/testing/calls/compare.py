"""Holding a compiled call against the eager one."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fxgraft.testing.calls.program import Outcome
from fxgraft.testing.values.nested import Container, structure_difference
from fxgraft.testing.values.tolerance import Measure, Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized


def compare(
    actual: Outcome,
    expected: Outcome,
    tolerance: Tolerance,
    precise: Callable[[], Outcome | None],
    again: Callable[[], Outcome],
) -> list[Measure]:
    """A measure for each value that is not the very same in both, and for each other difference.

    `precise` makes the expected call in float64, and `again` makes it once more as it was.
    """
    defined = Uninitialized(lambda: again().values, tolerance)
    if difference := structure_difference(actual.output, expected.output, leaf_types=True):
        return [Measure("the", fault=difference)]
    measures = list(_other_differences(actual, expected))
    for path, want in expected.values.items():
        if path in actual.values and not isinstance(want, Container) and actual.values[path] is not want:
            got = actual.values[path]
            if path in expected.gradients and (got is None or want is None):
                got, want = (torch.zeros_like(want), want) if got is None else (got, torch.zeros_like(got))

            def exact(path: str = path) -> object:
                outcome = precise()
                return outcome and outcome.values.get(path)

            name = f"{path} afterwards" if path in expected.state else path
            measures.append(defined.judge(path, name, got, want, exact))
    return measures


def _other_differences(actual: Outcome, expected: Outcome) -> Iterator[Measure]:
    for path in expected.output:
        got, want = actual.aliases.get(path), expected.aliases.get(path)
        if got != want:
            yield Measure(path, fault=f"shares memory with {got or 'nothing'}, but in eager with {want or 'nothing'}")
        if (path in actual.tracked) != (path in expected.tracked):
            yield Measure(path, fault=f"has requires_grad={path in actual.tracked}, unlike in eager")
    for path, value in expected.state.items():
        if path not in actual.state and isinstance(value, Tensor):
            yield Measure(path, fault="was not set")
