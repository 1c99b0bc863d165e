"""An op's implementations, and which of them a call runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft._torch import dispatch
from fxgraft.ops.schema import tensors_in


@dataclass(frozen=True, eq=False)
class Kernel:
    """One implementation of an op, for one device type or dispatch key, wherever `when` holds."""

    name: str
    device: str
    when: Callable[..., Any] | None
    function: Callable[..., Any]

    @property
    def key(self) -> str:
        return dispatch.backend_key(self.device)

    def serves(self, key: str) -> bool:
        return self.key in (key, dispatch.ANY_BACKEND)


def key_of_call(values: Sequence[Any]) -> str:
    """The backend key that these arguments dispatch to. Without tensors, a device among them decides."""
    tensors = tensors_in(values)
    if tensors:
        return dispatch.key_of_tensors(tensors)
    device = next((each for each in values if isinstance(each, torch.device)), None) or torch.get_default_device()
    return dispatch.backend_key(device.type)


def first_that_applies(kernels: Sequence[Kernel], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """One function that runs the first of `kernels` whose `when` holds."""
    for kernel in reversed(kernels):
        otherwise = kernel.function if kernel.when is None else _guarded(kernel.when, kernel.function, otherwise)
    return otherwise


def _guarded(when: Callable[..., Any], then: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return (then if when(*args, **kwargs) else otherwise)(*args, **kwargs)
        return then(*args) if when(*args) else otherwise(*args)

    return run
