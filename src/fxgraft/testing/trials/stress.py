"""Faults of a kernel that one call does not show: unwritten output, a later wrong result, and a remembered one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft.errors import headline, is_out_of_memory
from fxgraft.ops.comparing import activations_among, perturb_
from fxgraft.ops.uninitialized import FILLS, FilledEmpty
from fxgraft.report.records import Measure
from fxgraft.testing.values.tensors import copies, has_storage
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized

Run = Callable[[Sequence[Any]], Mapping[str, Any]]
"""From arguments, which it leaves as they are, to the results and the written values by name."""

_MOST_CALLS, _FEWEST_CALLS, _ENOUGH_SECONDS = 128, 4, 1.0
_EXACT = Tolerance(0, 0)


@dataclass(frozen=True)
class Lapse:
    """What a kernel does wrong, as the end of a sentence, and the two values that show it."""

    sentence: str
    measure: Measure
    values: tuple[Any, Any] = (None, None)


def stress(kernel: Run, reference: Run, arguments: Sequence[Any], tolerance: Tolerance) -> Lapse | None:
    """Hold further calls of a kernel against its own first one, so that a kernel which is only lossy passes."""
    try:
        return next(_Stress(kernel, reference, arguments, tolerance).lapses(), None)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Lapse(f"raises in a later call: {headline(error)}", Measure("a later call"))


class _Stress:
    def __init__(self, kernel: Run, reference: Run, arguments: Sequence[Any], tolerance: Tolerance) -> None:
        leaves = [leaf for value in arguments for leaf in (value if isinstance(value, (list, tuple)) else [value])]
        originals = activations_among([leaf for leaf in leaves if has_storage(leaf)])
        own = dict(zip(map(id, originals), copies(originals), strict=True))

        def with_copies(value: Any) -> Any:
            return [*map(with_copies, value)] if isinstance(value, (list, tuple)) else own.get(id(value), value)

        held, self._activations = with_copies(arguments), list(own.values())
        self._kernel, self._reference = lambda: dict(kernel(held)), lambda: dict(reference(held))
        self._defined = Uninitialized(self._reference, tolerance)

    def lapses(self) -> Iterator[Lapse]:
        returned = self._kernel()
        first = _snapshot(returned)
        yield from self._unwritten()
        yield from self._later_calls(first)
        yield from self._remembered(first)
        yield from self._lapses("overwrites the result of an earlier call", returned, first)

    def _unwritten(self) -> Iterator[Lapse]:
        results = []
        for fill in (*FILLS, FILLS[0]):
            with FilledEmpty(fill, inside_kernels=True):
                results.append(_snapshot(self._kernel()))
        one, other, again = results
        if not any(self._lapses("", again, one)):  # Else it differs from call to call anyway, which is told next.
            yield from self._lapses("leaves part of its output unwritten", other, one)

    def _later_calls(self, first: Mapping[str, Any]) -> Iterator[Lapse]:
        end = time.perf_counter() + _ENOUGH_SECONDS
        for count in range(_MOST_CALLS):
            if count >= _FEWEST_CALLS and time.perf_counter() > end:
                return
            yield from self._lapses("gives another result in a later call with equal arguments", self._kernel(), first)

    def _remembered(self, first: Mapping[str, Any]) -> Iterator[Lapse]:
        """Only a result that stays the very same counts, as the kernel may rely on something in the old values."""
        before = _snapshot(self._reference())
        with torch.no_grad():
            for tensor in self._activations:
                perturb_(tensor)
        try:
            after, actual = self._reference(), self._kernel()
        except Exception:  # The new values are not valid ones.
            return
        stale = [
            name for name in first if name in after and not _EXACT.judge(name, actual.get(name), first[name]).fault
        ]
        moved = [name for name in stale if self._defined.judge(name, name, after[name], before[name]).fault]
        yield from self._lapses(
            "returns a remembered result for new values", actual, {key: after[key] for key in moved}
        )

    def _lapses(self, sentence: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[Lapse]:
        for name, want in expected.items():
            if (measure := self._defined.judge(name, name, actual.get(name), want)).fault:
                yield Lapse(f"{sentence}: {measure}", measure, (actual.get(name), want))


def _snapshot(results: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(results, copies(list(results.values())), strict=True))
