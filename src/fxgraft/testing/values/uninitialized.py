"""Leaving out of a comparison the elements that the expected run itself takes from uninitialized memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxgraft.ops.comparing import filled_runs, same_elements
from fxgraft.report.records import Measure
from fxgraft.testing.values.float64 import if_possible
from fxgraft.testing.values.tensors import has_storage
from fxgraft.testing.values.tolerance import Precise, Tolerance


class Uninitialized:
    """This finds such elements by what `run` gives when `torch.empty` is filled one way and another.

    `run` gives the expected values in a list or dict. It is called only once a value differs.
    """

    def __init__(self, run: Callable[[], Any], tolerance: Tolerance) -> None:
        self._run, self._tolerance = run, tolerance

    def judge(self, key: Any, path: str, actual: Any, expected: Any, precise: Precise = lambda: None) -> Measure:
        """Compare two leaves as `Tolerance.judge` does, but for those elements of the value at `key`."""
        measure = self._tolerance.judge(path, actual, expected, precise)
        if not (measure.fault and measure.error and has_storage(actual) and has_storage(expected)):
            return measure
        if (undefined := self._undefined(key, expected)) is None:
            return measure

        def cleared(value: Any) -> Any:
            fits = isinstance(value, Tensor) and value.shape == undefined.shape
            return value.masked_fill(undefined.to(value.device), 0) if fits else value

        self._tolerance.note(f"Elements of {path} that eager leaves uninitialized were not compared.")
        return self._tolerance.judge(path, cleared(actual), cleared(expected), lambda: cleared(precise()))

    def _undefined(self, key: Any, like: Tensor) -> Tensor | None:
        """Return where the value follows the fill, and does not change from run to run anyway."""
        values: list[Any] = [run.get(key) if isinstance(run, dict) else run[key] for run in self._filled_runs]
        if not values or not all(has_storage(value) and value.shape == like.shape for value in values):
            return None
        first, other, again = (value.cpu() for value in values)
        undefined = same_elements(first, again) & ~same_elements(first, other)
        return undefined if undefined.any() else None

    @functools.cached_property
    def _filled_runs(self) -> list[Any]:
        with if_possible():
            return filled_runs(self._run, inside_kernels=False)
        return []
