"""Running any program in float64, whatever dtypes it asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft._torch import fakes, replay
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import rng

autocast_off = torch._C._DisableAutocast

NARROW = (torch.float16, torch.bfloat16, torch.float32)
_DRAWN_BY_DTYPE = {
    getattr(torch.ops.aten, name + suffix)
    for name in ("uniform", "normal", "exponential", "log_normal", "cauchy")
    for suffix in ("", "_")
} | {torch.ops.aten.rand_like, torch.ops.aten.randn_like}


def widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


class Widened(TorchDispatchMode):
    """Each op computes in float64. A narrow tensor, such as a weight, is widened for one op at a time.

    `reference_of` gives the Python function that defines an op, if there is one, to be run in its kernels' place.
    """

    supports_higher_order_operators = True

    def __init__(self, reference_of: Callable[[OpOverload], Callable[..., Any] | None]) -> None:
        super().__init__()
        self._reference_of = reference_of
        self._has_halves = False
        """If so, float32 is precise enough for an op that has no kernel for float64."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            with self:
                return replay.run_opened(op, args, kwargs)
        self._has_halves |= any(map(_is_half, fakes.tree_leaves((args, kwargs))))
        if (body := op.decompose if op._can_decompose() else self._reference_of(op)) is not None:
            with self:
                return body(*args, **kwargs)
        if op is torch.ops.aten.view.dtype:
            raise NotImplementedError("A program that reads the bits of its numbers has no float64 form")
        if op.overloadpacket in _DRAWN_BY_DTYPE:
            raise NotImplementedError(f"{op} would draw other numbers in float64")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return _write(op, args, kwargs)
        if rng.is_random(op) and not any(isinstance(each, torch.Tensor) for each in args):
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


def _write(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    wide_args, wide_kwargs = fakes.tree_map(widen, (args, kwargs))
    result = op(*wide_args, **wide_kwargs)
    targets: dict[int, torch.Tensor] = {}
    for position, each in enumerate(op._schema.arguments):
        if each.alias_info is not None and each.alias_info.is_write:
            pair = (args[position], wide_args[position]) if position < len(args) else None
            given, wide = pair or (kwargs.get(each.name), wide_kwargs.get(each.name))
            for narrow, written in zip(fakes.tree_leaves(given), fakes.tree_leaves(wide), strict=True):
                if narrow is not written:
                    targets[id(written)] = narrow.copy_(written)
    return fakes.tree_map_only(torch.Tensor, lambda each: targets.get(id(each), each), result)
