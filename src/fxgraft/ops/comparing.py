"""What the autotuner and the checks share when they hold a kernel against its op's reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import fakes, operators, replay
from fxgraft._torch.dispatch import is_parameter
from fxgraft.ops.kernels import key_of_call
from fxgraft.ops.schema import tensors_in

aten = torch.ops.aten

SMALLEST_MASK = 1e8
"""Numbers from here on are judged apart, so that they do not set the scale for the rest."""
FILLS = (0, 1)
"""The two ways to fill. An integer tensor gets this very number, which is safe as an index."""

_FLOATS = (-61.0, 97.0)
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)


def default_rtol(dtype: torch.dtype) -> float:
    """Return the relative error that passes as rounding where nothing better is known."""
    info = torch.finfo(dtype)
    return {64: 1e-9, 32: 3e-5, 16: 4 * info.eps}.get(info.bits, info.eps)


def agree(actual: Any, expected: Any) -> bool:
    """Return whether two results of an op are equal, or floats that differ by no more than `default_rtol` allows."""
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
    ordinary = expected.abs() < SMALLEST_MASK
    error, size = (torch.where(ordinary, values, 0).abs() for values in (actual - expected, expected))
    is_close = error.max() <= 2 * rtol * size.max() and error.mean() <= rtol * size.mean()
    return bool(is_close and (ordinary | torch.isclose(actual, expected, rtol, 0, equal_nan=True)).all())


def _can_perturb(tensor: Tensor) -> bool:
    """Return whether a tensor holds plain floats. Only the caller knows which integers are valid."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.layout == torch.strided and not tensor.is_meta


def activations_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors to perturb: the floating ones that are no weights or, if there are none, the weights."""
    floats = list(filter(_can_perturb, tensors))
    return [tensor for tensor in floats if not is_parameter(tensor)] or floats


def perturb_(tensor: Tensor) -> None:
    """Scale each element by its own factor from a half to one, which keeps signs, zeros, infinities and bounds."""
    elements = tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    generator = torch.Generator(tensor.device).manual_seed(0)
    elements.mul_(elements.new_empty(elements.shape).uniform_(0.5, 1, generator=generator))


class FilledEmpty(replay.TorchDispatchMode):
    """This mode fills each new empty tensor in one of the `FILLS`; with `inside_kernels`, those of custom ops too."""

    supports_higher_order_operators = True

    def __init__(self, fill: int, *, inside_kernels: bool) -> None:
        super().__init__()
        self._fill, self._inside_kernels = fill, inside_kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep a kernel that is itself compiled so."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        if self._inside_kernels and tensors and not types:
            if operators.is_custom(op):
                with self:
                    return replay.run_kernel(op, key_of_call(tensors), args, kwargs)
            if isinstance(op, operators.HigherOrderOperator) and op.name().startswith("auto_functionalized"):
                with self:
                    return replay.run_opened(op, args, kwargs)
        result = op(*args, **kwargs)
        if getattr(op, "overloadpacket", None) in _EMPTY and result.layout == torch.strided:
            result.fill_(_FLOATS[self._fill] if result.is_floating_point() else self._fill)
        return result


def filled_runs(run: Callable[[], Any], *, inside_kernels: bool) -> list[Any]:
    """Return what `run` gives with one fill, the other, and the first again, which shows what varies anyway."""
    results = []
    for fill in (*FILLS, FILLS[0]):
        with FilledEmpty(fill, inside_kernels=inside_kernels):
            results.append(run())
    return results


def spanned(tensor: Tensor) -> Tensor:
    """Return the storage from a tensor's first element to its last, which can be written even if it is expanded."""
    return tensor.detach().as_strided([fakes.span(tensor.shape, tensor.stride())], [1])


def same_elements(first: Tensor, second: Tensor) -> Tensor:
    """Return where two tensors are equal, or both NaN."""
    return (first == second) | (first.isnan() & second.isnan())
