"""Running lowered graphs on real tensors, and listening to the ops that any callable runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._library import custom_ops
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft._torch import dispatch
from fxgraft._torch.operators import HigherOrderOperator, OpOverload

Listener = Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any]


def custom_op_kernel(op: OpOverload, device: str) -> Callable[..., Any] | None:
    """The user's function behind a `torch.library.custom_op`."""
    definition = custom_ops._maybe_get_opdef(op)
    if definition is None:
        return None
    wrapper = definition._backend_fns.get(device) or definition._backend_fns.get(None)
    return wrapper and inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals.get("fn")


def run_kernel(op: OpOverload, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an op's kernel itself, so that a listener hears the ops inside it."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key if key != dispatch.ANY_BACKEND else "CPU"))
    return op.redispatch(keys, *args, **kwargs)


def run_opened(op: HigherOrderOperator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a higher-order op as the plain calls that it stands for."""
    if op is torch.ops.higher_order.cond:
        return args[1 if args[0] else 2](*args[3])
    return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


class Listening(TorchDispatchMode):
    """Hands each op to `listener`, which runs it and gives its result."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if isinstance(op, HigherOrderOperator):
            with self:
                return run_opened(op, args, kwargs or {})
        return self._listener(op, args, kwargs or {})
