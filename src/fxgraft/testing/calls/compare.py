"""Holding a compiled call against the eager one."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fxgraft.graph.effects import has_other_ranks
from fxgraft.report.records import Measure
from fxgraft.testing.calls.workload import Outcome, Program
from fxgraft.testing.values.nested import Container, structure_difference
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized


def compare(program: Program, at: int, actual: Outcome, expected: Outcome, tolerance: Tolerance) -> list[Measure]:
    """Measure each value of the program's call `at` that is not the very same in both, and each other difference."""
    # Other ranks would not make the call once more.
    defined = Uninitialized(lambda: (expected if has_other_ranks() else program.eager()[at]).values, tolerance)
    if difference := structure_difference(actual.output, expected.output, leaf_types=True):
        return [Measure("the", fault=difference)]
    measures = list(_other_differences(actual, expected))
    for path, want in expected.values.items():
        if path in actual.values and not isinstance(want, Container) and actual.values[path] is not want:
            got = actual.values[path]
            if path in expected.gradients and (got is None or want is None):
                got, want = (torch.zeros_like(want), want) if got is None else (got, torch.zeros_like(got))

            def exact(path: str = path) -> object:
                return program.precise[at].values.get(path) if program.precise else None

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
