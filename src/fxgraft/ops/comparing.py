"""What the autotuner and the checks share when they hold a kernel against its op's reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch.dispatch import is_parameter

_SMALLEST_MASK = 1e8
"""Numbers from here on are compared one by one, so that they do not set the scale for the rest."""


def default_rtol(dtype: torch.dtype) -> float:
    """The relative error that passes as rounding where nothing better is known."""
    info = torch.finfo(dtype)
    return {64: 1e-9, 32: 3e-5, 16: 4 * info.eps}.get(info.bits, info.eps)


def agree(actual: Any, expected: Any) -> bool:
    """Whether two results of an op are equal, or floats that differ by no more than `default_rtol` allows."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        if isinstance(actual, float) and isinstance(expected, float):
            return math.isclose(actual, expected, rel_tol=default_rtol(torch.float32))
        return type(actual) is type(expected) and actual == expected
    if (actual.dtype, actual.shape, actual.device) != (expected.dtype, expected.shape, expected.device):
        return False
    actual, expected = actual.to_dense(), expected.to_dense()
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(actual, expected)
    rtol = default_rtol(expected.dtype)
    if expected.itemsize < 4:
        actual, expected = actual.float(), expected.float()
    ordinary = expected.abs() < _SMALLEST_MASK
    error, size = (torch.where(ordinary, values, 0).abs() for values in (actual - expected, expected))
    is_close = error.max() <= 2 * rtol * size.max() and error.mean() <= rtol * size.mean()
    return bool(is_close and (ordinary | torch.isclose(actual, expected, rtol, 0, equal_nan=True)).all())


def can_perturb(tensor: Tensor) -> bool:
    """Whether a tensor holds plain floats. Integers stay as they are, as only the caller knows which are valid."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.layout == torch.strided and not tensor.is_meta


def activations_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors to perturb: the floating ones that are no weights or, if there are none, the weights."""
    floats = list(filter(can_perturb, tensors))
    return [tensor for tensor in floats if not is_parameter(tensor)] or floats


def perturb_(tensor: Tensor) -> None:
    """Scale each element by its own factor from a half to one, which keeps signs, zeros, infinities and bounds."""
    elements = tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    generator = torch.Generator(tensor.device).manual_seed(0)
    elements.mul_(elements.new_empty(elements.shape).uniform_(0.5, 1, generator=generator))
