"""Torch's copy-on-write flag on a storage, and the counts of who holds a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Torch clears the flag whenever it hands out a pointer through which the storage can be written."""


def set_copy_on_write(tensor: torch.Tensor) -> bool:
    """Flag the tensor's storage, and return False if torch cannot.

    The lazy clone is dropped at once. With no second owner, a write clears the flag and copies nothing.
    """
    try:
        with torch.no_grad():
            torch._lazy_clone(tensor)
    except RuntimeError:  # Memory that torch's allocator does not own.
        return False
    return True


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Return whether a view, a DLPack capsule or C++ code holds the tensor or its storage."""
    storage = tensor.untyped_storage()  # This object is the storage's second holder.
    return torch._C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1  # type: ignore[attr-defined]


def _address(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


address_for_reading: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _address)
"""It gives `tensor.data_ptr()` without clearing the copy-on-write flag."""
lazy_clone = torch._lazy_clone


def places(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Return numbers that tell in which storage, and where in it, each tensor begins."""
    return *map(torch._C._storage_address, tensors), *map(torch.Tensor.storage_offset, tensors)  # type: ignore[attr-defined, arg-type]
