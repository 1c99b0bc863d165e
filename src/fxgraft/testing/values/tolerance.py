"""Whether two results differ by more than rounding explains."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch
from torch import Tensor

from fxgraft.errors import headline, is_out_of_memory
from fxgraft.graph.values import describe
from fxgraft.ops.comparing import SMALLEST_MASK, default_rtol
from fxgraft.report.records import Measure
from fxgraft.testing.values.tensors import dense

Precise = Callable[[], Any]
"""Gives the expected value as a float64 run has it, or None. It is called only when the verdict needs it."""

_SMALLEST_OUTLIER, _MILDEST_MASK = 2**8, 2**13
_ORDINARY = 2.0**-4
"""Beside large numbers, anything smaller may be what rounding left of a zero."""


@dataclass(frozen=True)
class Tolerance:
    """A tolerance has `rtol` and `atol` as in `torch.allclose` or, with neither, comes from eager's own error."""

    rtol: float | None = None
    atol: float | None = None
    notes: list[str] = field(default_factory=list, compare=False, repr=False)
    """Where a comparison had to do with less than usual."""
    loss: float | None = None
    """For a lossy rule: floats also pass if the root mean square of the error is at most this share of theirs."""
    losses: list[float] = field(default_factory=list, compare=False, repr=False)
    """That share for each value that was held against `loss`."""

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be a number that is not negative, not {value!r}")

    @property
    def explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def judge(self, path: str, actual: Any, expected: Any, precise: Precise = lambda: None) -> Measure:
        """Compare two leaves. If that takes a float64 run for which there is no memory, raise `OutOfMemoryError`."""
        try:
            return self._judge(path, actual, expected, precise)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            cause = headline(error)
        if (measure := self._judge(path, actual, expected, lambda: None)).fault:
            raise torch.OutOfMemoryError(
                f"{measure} by its dtype alone, and the float64 run that tells rounding from a fault raised {cause}"
            )
        self.note("The float64 run ran out of memory, so tolerances went by dtype.")
        return measure

    def lossy(self, loss: float | None) -> Tolerance:
        """Return the tolerance for a rule whose `tolerance` is `loss`."""
        return self if loss is None else replace(self, loss=loss, losses=[])

    def note(self, sentence: str) -> None:
        """Keep a remark for the report, once."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    def _judge(self, path: str, actual: Any, expected: Any, precise: Precise) -> Measure:
        if actual is expected:
            return Measure(path)
        if not all(isinstance(value, (Tensor, numpy.ndarray)) for value in (actual, expected)):
            return self._plain(path, actual, expected, precise)
        actual, expected = dense(actual), dense(expected)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return Measure(path, fault=f"is {describe(actual)}, not {describe(expected)}")
        if actual.device != expected.device:
            return Measure(path, fault=f"is on {actual.device}, not {expected.device}")
        if actual.is_meta or not actual.numel():
            return Measure(path)
        inexact = expected.is_floating_point() or expected.is_complex()
        return (self._floats if inexact else self._integers)(path, actual, expected, precise)

    def _plain(self, path: str, actual: Any, expected: Any, precise: Precise) -> Measure:
        if type(actual) is type(expected) and isinstance(expected, (float, complex, numpy.inexact)):
            # A Python float was most likely read from a float32 tensor.
            values = [torch.as_tensor(numpy.asarray(value)) for value in (actual, expected)]
            measure = self._floats(path, *values, precise, torch.float32)  # type: ignore[call-arg, arg-type]
            return Measure(path, measure.error, measure.tolerance, measure.fault and f"is {actual}, not {expected}")
        if isinstance(actual, Tensor) == isinstance(expected, Tensor) and actual == expected:
            return Measure(path)
        if type(actual) is type(expected) is int:
            return Measure(path, abs(actual - expected), fault=f"is {actual}, not {expected}")
        shown = [describe(value) if isinstance(value, Tensor) else repr(value) for value in (actual, expected)]
        return Measure(path, fault=f"is {shown[0]}, not {shown[1]}")

    def _integers(self, path: str, actual: Tensor, expected: Tensor, precise: Precise) -> Measure:
        wrong = actual != expected
        if not (count := int(wrong.sum())):
            return Measure(path)
        gap = (actual.double() - expected.double()).abs().clamp(min=1) * wrong
        fault = f"differs in {count} of {wrong.numel()} elements, by up to {gap.max():.0f}"
        if self.explicit:
            passes = bool((gap <= (self.atol or 0) + (self.rtol or 0) * expected.double().abs()).all())
        elif (exact := _like(precise(), expected)) is None:
            passes = False
        else:  # Rounding flips an argmax or a quantised value now and then, in eager too.
            quantised = expected.dtype in (torch.int8, torch.uint8) and gap.max() == 1
            flips = int((exact.to(expected.device) != expected).sum())
            passes = count <= 3 * flips + (wrong.numel() // 2000 + (wrong.numel() >= 64) if quantised else 0)
        return Measure(path, float(gap.max()), float(gap.max()) if passes else 0.0, None if passes else fault)

    def _floats(
        self, path: str, actual: Tensor, expected: Tensor, precise: Precise, dtype: torch.dtype | None = None
    ) -> Measure:
        dtype = dtype or expected.dtype
        if dtype.itemsize > 1 and not self.explicit and torch.equal(actual, expected):
            top = expected.abs().max().reshape(1).double().nan_to_num(posinf=0)
            return Measure(path, 0.0, _Bounds.of_rounding(top, dtype).largest)
        got, want = _numbers(actual), _numbers(expected)
        if fault := _special_values_differ(got, want):
            return Measure(path, math.inf, 0.0, fault)
        finite = want.isfinite()
        if self.loss is not None:
            measure = _within_loss(path, got[finite], want[finite], self.loss)
            self.losses.append(measure.relative or 0.0)
            is_wrong = measure.fault and replace(self, loss=None)._floats(path, actual, expected, precise, dtype).fault
            return measure if is_wrong else replace(measure, fault=None)
        if self.explicit:
            return self._within_given(path, got[finite], want[finite])
        huge = finite & (want.abs() >= min(SMALLEST_MASK, torch.finfo(dtype).max / 2, _first_outlier(want, dtype)))
        groups: list[Any] = [slice(None)] if finite.all() and not huge.any() else [finite & ~huge, huge]

        def judge(group: Any) -> Measure:
            def noise() -> Tensor | None:
                exact = _like(precise(), expected)
                return None if exact is None else _noise(want[group], _numbers(exact)[group], dtype)

            return _within_rounding(path, got[group], want[group], dtype, noise)

        return worst([judge(group) for group in groups if want[group].numel()] or [Measure(path)])

    def _within_given(self, path: str, got: Tensor, want: Tensor) -> Measure:
        if not want.numel():
            return Measure(path)
        error, allowed = (got - want).abs(), (self.atol or 0) + (self.rtol or 0) * want.abs()
        at = torch.where(error == 0, 0, error / allowed).argmax()
        measure = float(error[at]), float(allowed[at])
        return Measure(path, *measure, _too_far(*measure) if measure[0] > measure[1] else None)


def _within_loss(path: str, got: Tensor, want: Tensor, loss: float) -> Measure:
    """Judge by the root mean square. A mask's values do not count as part of the result's."""
    if not want.numel():
        return Measure(path, relative=0.0)
    is_mask = (want.abs() >= SMALLEST_MASK) & (got == want)
    error, size = _rms(got - want), _rms(want.masked_fill(is_mask, 0))
    relative = error / size if size else math.inf if error else 0.0
    fault = f"is off by {relative * 100:.3g}% in the mean, where the rule's tolerance is {loss * 100:.3g}%"
    largest, exceeded = float((got - want).abs().max()), ("typical", loss * size)
    return Measure(path, largest, math.inf, fault if relative > loss else None, exceeded, relative)


def worst(measures: list[Measure]) -> Measure:
    """Return the first fault, or else the error that came nearest to its tolerance."""
    faults = [measure for measure in measures if measure.fault]
    return faults[0] if faults else max(measures, key=lambda measure: (measure.share, measure.tolerance))


def _first_outlier(values: Tensor, dtype: torch.dtype) -> float:
    """Return a bound below the large numbers that stand far from all others.

    Less far will do in half precision, and for a mask such as -1e4.
    """
    finite = values.nan_to_num(0, 0, 0)
    sizes = finite.abs()
    if sizes.max() < _SMALLEST_OUTLIER:
        return math.inf
    for low, high in itertools.pairwise(torch.frexp(sizes[sizes >= _ORDINARY]).exponent.unique().tolist()):
        bound = 2.0 ** (high - 1)
        is_mask = bound >= _MILDEST_MASK and finite.max() < bound
        if bound >= _SMALLEST_OUTLIER and high - low > (5 if is_mask or dtype.itemsize <= 2 else 10):
            return bound
    return math.inf


def _numbers(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.cpu().double().flatten()


def _like(exact: Any, expected: Tensor) -> Tensor | None:
    if isinstance(exact, float):
        exact = torch.tensor(exact, dtype=torch.float64)
    if not isinstance(exact, (Tensor, numpy.ndarray)):
        return None
    exact = dense(exact)
    return exact if exact.shape == expected.shape and exact.is_complex() == expected.is_complex() else None


def _special_values_differ(got: Tensor, want: Tensor) -> str | None:
    if got.isfinite().all() and want.isfinite().all():
        return None
    for name, test in (("NaN", torch.isnan), ("inf", torch.isposinf), ("-inf", torch.isneginf)):
        if extra := int((test(got) & ~test(want)).sum()):
            return f"has {name} in {extra} of {want.numel()} elements that should not"
        if lacking := int((test(want) & ~test(got)).sum()):
            return f"lacks {name} in {lacking} of {want.numel()} elements that should have it"
    return None


def _noise(want: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return eager's own error, or None if it is so large that the float64 run must have computed something else."""
    noise = torch.where(exact.abs() <= torch.finfo(dtype).max, want - exact, 0).abs()
    cancels = _rms(exact) < 0.1 * _rms(want)  # A true zero, of which eager has only the rounding.
    most = 0.5 if torch.finfo(dtype).bits <= 16 else 0.25
    return noise if cancels or _rms(noise) <= most * _rms(want) else None


def _within_rounding(
    path: str, got: Tensor, want: Tensor, dtype: torch.dtype, noise: Callable[[], Tensor | None]
) -> Measure:
    error = got - want
    measure = _Bounds.of_rounding(want, dtype).apply(path, error, want)
    if measure.fault is None:
        return measure
    own = noise()
    bounds = _Bounds.default(want, dtype) if own is None else _Bounds.of_noise(want, dtype, own)
    return bounds.apply(path, error, want)


@dataclass(frozen=True)
class _Bounds:
    """Bounds limit the largest error, its root mean square, and the part of it that scales the whole result."""

    largest: float
    typical: float
    scale: float

    @staticmethod
    def of_rounding(want: Tensor, dtype: torch.dtype) -> _Bounds:
        """Return what passes whatever eager's error is: an ulp or so in half precision, more in wider dtypes."""
        info = torch.finfo(dtype)
        half = info.bits <= 16
        ulps, least = (0.5 if half else 16) * info.eps, info.smallest_normal * (info.eps if half else 1)
        scale = 0.85 * info.eps if half else math.inf
        return _Bounds(3 * ulps * float(want.abs().max()) + least, ulps * _rms(want) + least, scale)

    @staticmethod
    def of_noise(want: Tensor, dtype: torch.dtype, noise: Tensor) -> _Bounds:
        floor, size = _Bounds.of_rounding(want, dtype), _rms(want)
        typical = max(_rms(noise), torch.finfo(dtype).eps / 8 * size)
        # Where a few elements make up the whole of eager's error, it may be small by luck.
        samples = min(_samples(noise), _samples(want))
        luck = min(60 / samples * typical, max(default_rtol(dtype) * size, 10 / samples * typical))
        relative = typical / size if size else math.inf
        return _Bounds(
            floor.largest + 5 * float(noise.max()) + luck * math.sqrt(want.numel() / samples),
            floor.typical + 3 * typical + luck,
            max(floor.scale, 2 * relative) + 4 * relative / samples,
        )

    @staticmethod
    def default(want: Tensor, dtype: torch.dtype) -> _Bounds:
        rtol, floor = default_rtol(dtype), _Bounds.of_rounding(want, dtype)
        return _Bounds(floor.largest + 2 * rtol * float(want.abs().max()), floor.typical + rtol * _rms(want), math.inf)

    def apply(self, path: str, error: Tensor, want: Tensor) -> Measure:
        largest, fault, exceeded = float(error.abs().max()), None, None
        if largest > self.largest:
            fault = _too_far(largest, self.largest)
        elif (typical := _rms(error)) > self.typical:
            fault = f"is off by {typical:.3g} in the mean, where {self.typical:.3g} is allowed"
            exceeded = "typical", self.typical
        elif want.any() and abs(scale := float(error @ want / (want @ want))) > self.scale:
            fault = f"is scaled by {scale:+.2%}, where {self.scale:.2%} is allowed"
            exceeded = "scale", self.scale
        return Measure(path, largest, self.largest, fault, exceeded)


def _too_far(error: float, allowed: float) -> str:
    return f"is off by {error:.3g}, where {allowed:.3g} is allowed"


def _rms(values: Tensor) -> float:
    top = float(values.abs().max())
    return top * float((values / top).square().mean().sqrt()) if 0 < top < math.inf else top


def _samples(values: Tensor) -> float:
    """Return how many elements matter to the root mean square."""
    if not values.any():
        return values.numel()
    squares = (values / values.abs().max()).square()
    return float(squares.sum() ** 2 / squares.square().sum())
