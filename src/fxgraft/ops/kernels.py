"""An op's implementations, and which of them a call runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft._torch import dispatch
from fxgraft.ops.schema import tensors_in

_NO_BACKEND = ("Autograd", "Autocast", "Composite", "Python", "Func", "ADInplace", "Backend", "Meta", "Undefined")


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel is one implementation of an op, for one device type or dispatch key, wherever `when` holds."""

    name: str
    device: str
    when: Callable[..., Any] | None
    function: Callable[..., Any]

    @property
    def key(self) -> str:
        return backend_key(self.device)

    def serves(self, key: str) -> bool:
        return self.key in (key, dispatch.ANY_BACKEND)


@functools.cache
def backend_key(device: str) -> str:
    """Return the dispatch key for a device type such as `cuda`, or for a key's own name."""
    try:
        key = dispatch.key_of_device(device) if dispatch.parse_key(device) is None else device
    except RuntimeError:
        raise ValueError(f"{device!r} is neither a device type, such as 'cpu' or 'cuda', nor a dispatch key") from None
    if key != dispatch.ANY_BACKEND and key.startswith(_NO_BACKEND):
        raise ValueError(f"{device!r} is no backend that a kernel can run on; a shape rule goes in fake=")
    return key


def key_of_call(values: Sequence[Any]) -> str:
    """Return the backend key that these arguments dispatch to. Without tensors, a device among them decides."""
    if not (tensors := tensors_in(values)):
        devices = [value for value in values if isinstance(value, torch.device)] or [torch.get_default_device()]
        return backend_key(devices[0].type)
    kinds = (tensor.device.type for tensor in tensors)
    key = dispatch.key_of_device(next((kind for kind in kinds if kind != "cpu"), "cpu"))
    if any(tensor.is_quantized for tensor in tensors):
        return f"Quantized{key}"
    layouts = {tensor.layout for tensor in tensors} - {torch.strided}
    return key if not layouts else f"Sparse{key}" if torch.sparse_coo in layouts else f"SparseCsr{key}"


def first_that_applies(kernels: Sequence[Kernel], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """Return one function that runs the first of `kernels` whose `when` holds."""
    for kernel in reversed(kernels):
        otherwise = kernel.function if kernel.when is None else _guarded(kernel.when, kernel.function, otherwise)
    return otherwise


def _guarded(when: Callable[..., Any], then: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return (then if when(*args, **kwargs) else otherwise)(*args, **kwargs)
        return then(*args) if when(*args) else otherwise(*args)

    return run
