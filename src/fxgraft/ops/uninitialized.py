"""Filling what `torch.empty` returns with a known number, so that a read of uninitialized memory shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fxgraft._torch import dispatch, operators, replay

aten = torch.ops.aten

FILLS = (0, 1)
"""The two ways to fill. An integer tensor gets this very number, which is safe as an index."""

_FLOATS = (-61.0, 97.0)
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)


class FilledEmpty(TorchDispatchMode):
    """Fills each new empty tensor in one of the `FILLS`; with `inside_kernels`, also those that custom ops allocate."""

    supports_higher_order_operators = True

    def __init__(self, fill: int, *, inside_kernels: bool) -> None:
        super().__init__()
        self._fill, self._inside_kernels = fill, inside_kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A kernel that is itself compiled stays so."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if self._inside_kernels and tensors and not types:
            if operators.is_custom(op):
                with self:
                    return replay.run_kernel(op, dispatch.key_of_tensors(tensors), args, kwargs)
            if isinstance(op, operators.HigherOrderOperator) and op.name().startswith("auto_functionalized"):
                with self:
                    return replay.run_opened(op, args, kwargs)
        result = op(*args, **kwargs)
        if getattr(op, "overloadpacket", None) in _EMPTY and result.layout == torch.strided:
            result.fill_(_FLOATS[self._fill] if result.is_floating_point() else self._fill)
        return result
