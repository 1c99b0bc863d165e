"""The modes under which `make_fx` gives the same functional ATen as AOTAutograd."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload


@contextmanager
def tracing_fakes(mode: fakes.FakeTensorMode) -> Iterator[None]:
    """Leave any trace under way for one in `mode`, with real constants allowed and no gradients or autocast."""
    before, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with fakes.real_tensors(), tracing(TracingContext(mode)), torch.inference_mode(False), fakes.running_fake(mode):
            yield
    finally:
        mode.allow_non_fake_inputs = before


@contextmanager
def functionalizing() -> Iterator[None]:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with torch._C._ExcludeDispatchKeyGuard(keys), FunctionalTensorMode():
        yield


def to_functional(value: Any) -> Any:
    return FunctionalTensor.to_functional(value) if isinstance(value, torch.Tensor) else value


def from_functional(value: Any) -> Any:
    if not isinstance(value, FunctionalTensor):
        return value
    torch._sync(value)
    return torch._from_functional_tensor(value.elem)


def was_mutated(value: Any) -> bool:
    """Return whether a functional tensor's values were changed. Raise if its shape or strides were."""
    if not isinstance(value, FunctionalTensor):
        return False
    torch._sync(value)
    if torch._functionalize_has_metadata_mutation(value.elem):
        raise RuntimeError("it changes the shape or strides of an argument in place")
    return bool(torch._functionalize_has_data_mutation(value.elem))  # type: ignore[attr-defined]


@contextmanager
def intercepting(ops: frozenset[OpOverload], handler: Callable[[OpOverload, Any, Any], Any]) -> Iterator[None]:
    """Pass each call of `ops` to `handler(op, args, kwargs)`, in code that needs no gradient.

    Below autograd, a composite op reaches a dispatch mode undecomposed, after autocast has cast its arguments.
    """
    with torch._C._AutoDispatchBelowAutograd(), _Intercept(ops, handler):
        yield


class _Intercept(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ops: frozenset[OpOverload], handler: Callable[[OpOverload, Any, Any], Any]) -> None:
        super().__init__()
        self._ops, self._handler = ops, handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._ops:
            return self._handler(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class FunctionalCollectives(TorchFunctionMode):
    """This mode calls what Dynamo would in the place of each of `torch.distributed`'s collectives."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) != "torch.distributed.distributed_c10d":
            return func(*args, **kwargs)
        from torch.distributed._functional_collectives import REDUCE_OP_TO_STR, traceable_collective_remaps

        if func not in traceable_collective_remaps:
            return func(*args, **kwargs)
        given = dict(inspect.signature(func).bind(*args, **kwargs).arguments)
        if "op" in given:
            given["op"] = REDUCE_OP_TO_STR[given["op"]]
        remapped: Any = traceable_collective_remaps[func]
        return remapped(**given)


@contextmanager
def failures_unlogged() -> Iterator[None]:
    """Keep torch from logging each fake op that raises and each guard refused. The caller reports those."""
    names = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
    loggers, thread = list(map(logging.getLogger, names)), threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return record.thread != thread or not (record.exc_info or str(record.msg).startswith("failed during"))

    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)
