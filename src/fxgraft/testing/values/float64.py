"""Running any program in float64, whatever dtypes it asks for. Rounding is judged against that run."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fxgraft._torch import fakes, operators, replay
from fxgraft._torch.operators import OpOverload
from fxgraft.errors import is_out_of_memory
from fxgraft.graph import rng
from fxgraft.ops.definition import lookup
from fxgraft.ops.schema import tensors_in

log = logging.getLogger(__name__)
NARROW = (torch.float16, torch.bfloat16, torch.float32)
_DRAWN_BY_DTYPE = {
    getattr(torch.ops.aten, name + suffix)
    for name in ("uniform", "normal", "exponential", "log_normal", "cauchy")
    for suffix in ("", "_")
} | {torch.ops.aten.rand_like, torch.ops.aten.randn_like}


@contextmanager
def if_possible() -> Iterator[None]:
    """End the block quietly if the program cannot run in this way, as in float64. A lack of memory still raises."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.info("A run for reference is not possible", exc_info=True)


def _reference(overload: OpOverload) -> Callable[..., Any] | None:
    op = lookup(overload)
    if op is None or any(kernel.function is op.reference for kernel in op.kernels):
        return None
    return lambda *args, **kwargs: op.schema.call(op.reference, op.schema.values(args, kwargs))


def widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


class Widened(replay.TorchDispatchMode):
    """This mode computes each op in float64. A narrow tensor, such as a weight, is widened for one op at a time.

    The body of an `fg.op` runs in its kernels' place.
    """

    supports_higher_order_operators = True
    _has_halves = False
    """If so, float32 is precise enough for an op that has no kernel for float64."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            with self:
                return replay.run_opened(op, args, kwargs)
        self._has_halves |= any(map(_is_half, fakes.tree_leaves((args, kwargs))))
        if (body := op.decompose if replay.can_decompose(op) else _reference(op)) is not None:
            with self:
                return body(*args, **kwargs)
        if op is torch.ops.aten.view.dtype:
            raise NotImplementedError("A program that reads the bits of its numbers has no float64 form")
        if op.overloadpacket in _DRAWN_BY_DTYPE:
            raise NotImplementedError(f"{op} would draw other numbers in float64")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if operators.schema_of(op).is_mutable:
            return _mutate(op, args, kwargs)
        if rng.is_random(op) and not any(isinstance(arg, torch.Tensor) for arg in args):
            return widen(op(*args, **kwargs))  # Another dtype would draw other numbers.
        args, kwargs = fakes.tree_map(widen, (args, kwargs))
        try:
            return fakes.tree_map(widen, op(*args, **kwargs))
        except RuntimeError:
            if not self._has_halves:
                raise
        args, kwargs = fakes.tree_map(_single, (args, kwargs))
        return fakes.tree_map(widen, op(*args, **kwargs))


def _is_half(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return dtype is torch.float16 or dtype is torch.bfloat16


def _single(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype == torch.float64 else value
    return torch.float32 if value is torch.float64 else value


def _mutate(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a mutating op on wide copies, and copy what it wrote back into the narrow arguments."""
    wide_args, wide_kwargs = fakes.tree_map(widen, (args, kwargs))
    result = op(*wide_args, **wide_kwargs)
    bound = (operators.bind(op, *call) or {} for call in ((args, kwargs), (wide_args, wide_kwargs)))
    mutated = (tensors_in([call[argument.name] for argument in operators.written_arguments(op)]) for call in bound)
    targets = {id(wide): narrow.copy_(wide) for narrow, wide in zip(*mutated, strict=True) if narrow is not wide}
    return fakes.tree_map_only(torch.Tensor, lambda tensor: targets.get(id(tensor), tensor), result)
