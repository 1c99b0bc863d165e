"""What a dispatch mode needs in order to see the ops inside another op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._library import custom_ops
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft._torch import dispatch
from fxgraft._torch.operators import HigherOrderOperator, OpOverload

__all__ = ["TorchDispatchMode"]


def can_decompose(op: OpOverload) -> bool:
    return op._can_decompose()


def custom_op_kernel(op: OpOverload, device: str) -> Callable[..., Any] | None:
    """Return the user's function behind a `torch.library.custom_op`."""
    definition = custom_ops._maybe_get_opdef(op)
    if definition is None:
        return None
    wrapper = definition._backend_fns.get(device) or definition._backend_fns.get(None)
    return wrapper and inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals.get("fn")


def run_kernel(op: OpOverload, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an op's kernel itself, so that a dispatch mode sees the ops inside it."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key if key != dispatch.ANY_BACKEND else "CPU"))
    return op.redispatch(keys, *args, **kwargs)


def run_opened(op: HigherOrderOperator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a higher-order op as the plain calls that it stands for."""
    if op is torch.ops.higher_order.cond:
        return args[1 if args[0] else 2](*args[3])
    return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
