"""Tensors as bytes and layouts: exact copies, shared storage, and whether a fake tells the truth."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from fxgraft._torch import fakes

_TRANSFER_BYTES = 64 << 20
Key = TypeVar("Key")


def has_storage(value: Any) -> bool:
    """Return whether a value is a tensor that is nothing but a view of some bytes."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )


def storage_key(value: Any) -> int | None:
    """Return a key that live aliases share, or None for a tensor with no elements and for anything else."""
    storage = fakes.storage_of(value) if has_storage(value) and value.numel() else None
    return None if storage is None else storage.cdata


def whole(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return all of a tensor's storage, as a vector."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def laid_over(data: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor with the layout of `like`, in the storage of `data`."""
    empty = torch.empty(0, dtype=dtype or like.dtype, device=data.device)
    tensor = empty.set_(data.untyped_storage(), like.storage_offset(), like.shape, like.stride())
    return tensor.conj() if like.is_conj() else tensor


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Compare two vectors of bytes, by the word where their length allows. `second` may be on another device."""
    if first.device != second.device and first.numel() == second.numel():
        parts = zip(first.split(_TRANSFER_BYTES), second.split(_TRANSFER_BYTES), strict=True)
        return all(same_bytes(part, other.to(part.device)) for part, other in parts)
    if first.numel() == second.numel() and first.numel() and first.numel() % 8 == 0:
        first, second = first.view(torch.int64), second.view(torch.int64)
    return torch.equal(first, second)


def copies(values: Sequence[Any]) -> list[Any]:
    """Return the values, with a copy of each tensor. Those that share storage still do."""
    storages: dict[Any, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        key = storage_key(tensor)
        if key is None:
            return tensor.detach().clone()
        if key not in storages:
            storages[key] = whole(tensor).clone()
        return laid_over(storages[key], tensor)

    return list(fakes.tree_map_only(Tensor, copy, list(values)))


def dense(value: Any) -> Tensor:
    """Return an array or any kind of tensor as a plain one."""
    tensor = value.detach() if isinstance(value, Tensor) else torch.as_tensor(numpy.array(value))
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_nested:
        return torch.cat([row.flatten() for row in tensor.unbind()])
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a tensor's shape and, if it has a storage, its place in that."""
    return (tensor.shape, tensor.stride(), tensor.storage_offset()) if has_storage(tensor) else (tensor.shape,)


def aliases(values: Iterable[tuple[Key, Any]]) -> dict[Key, Key]:
    """Map the key of each tensor that aliases an earlier one to the key of the first such."""
    first: dict[int, Key] = {}
    owners = {key: first.setdefault(storage, key) for key, value in values if (storage := storage_key(value))}
    return {key: owner for key, owner in owners.items() if owner != key}
