"""Telling whether a tensor has been written, for code that keeps something computed from it.

The version counter misses a write through `.data` and batch norm's update of its statistics. So the storage is flagged
copy-on-write, which costs nothing, and which torch undoes whenever it hands out a pointer to write through. That shows
nothing if such a pointer may be out already, as for a memory-mapped file or a NumPy view. There the contents are
compared with a copy. So are those of a tensor that is no parameter: programs do resize buffers, and torch cannot write
to a storage again that was resized under the flag.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import ClassVar

import torch

from fxgraft._torch import fakes, storages
from fxgraft._torch.counters import version_of

_SMALL_BYTES = 2**14
"""Up to this size a copy is kept in any case, so that a pointer that was taken only to read is no false alarm."""


class WriteWatch:
    """Notes a dense tensor's values as they are now. It keeps neither the tensor nor its memory alive.

    Make the watch first, and then compute from the tensor. Any number of watches of one tensor are independent.

        watch, packed = WriteWatch(weight), pack(weight)
        ...
        if watch.changed(weight):
            watch, packed = WriteWatch(weight), pack(weight)
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._flag = _Flag.raised_on(tensor)
        self._stamp = _stamp(tensor)
        self._copy = _bits(tensor).clone() if self._flag is None or tensor.nbytes <= _SMALL_BYTES else None

    @staticmethod
    def is_cheap_for(tensor: torch.Tensor) -> bool:
        """Return False if a watch would have to keep a large copy, and compare it at each look."""
        return tensor.nbytes <= _SMALL_BYTES or _Flag.raised_on(tensor) is not None

    def changed(self, tensor: torch.Tensor) -> bool:
        """Return False only if `tensor` holds the values that were noted. True can be a false alarm."""
        flag = self._flag
        # In this order, since another thread retires a flag before it raises the next.
        if flag is not None and storages.is_copy_on_write(tensor) and flag.is_current and _stamp(tensor) == self._stamp:
            return False
        if self._copy is None or _stamp(tensor)[-2:] != self._stamp[-2:]:
            return True
        return not torch.equal(_bits(tensor), self._copy)


class _Flag:
    """One stretch of time for which a storage has stayed copy-on-write. All watches made in it share it."""

    _current: ClassVar[weakref.WeakValueDictionary[int, _Flag]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, tensor: torch.Tensor) -> None:
        self.is_current = True
        self._storage = weakref.ref(tensor.untyped_storage())
        self._address = fakes.storage_of(tensor)  # While this weak reference lives, no other storage gets the address.

    def __del__(self) -> None:
        if self.is_current and (storage := self._storage()) is not None:
            storage.data_ptr()  # This clears the flag.

    @classmethod
    def raised_on(cls, tensor: torch.Tensor) -> _Flag | None:
        """Return None if the tensor is no parameter, or could be written without clearing the flag."""
        if type(tensor) is not torch.nn.Parameter:
            return None
        address = fakes.storage_address(tensor)
        with cls._lock:
            if (flag := cls._current.get(address)) is not None:
                if storages.is_copy_on_write(tensor):
                    return flag
                cls._current.pop(address).is_current = False
            # A storage stops being resizable when NumPy gets a view of it. One that torch did not allocate never is.
            is_private = tensor.untyped_storage().resizable() and not storages.has_other_holders(tensor)
            if not is_private or not storages.set_copy_on_write(tensor):
                return None
            cls._current[address] = flag = cls(tensor)
            return flag


def _stamp(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Where the tensor's elements lie, and at the end its shape and dtype."""
    place = fakes.storage_address(tensor), tensor.storage_offset(), tensor.stride()
    return place, version_of(tensor), tensor.shape, tensor.dtype


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as integers, so that NaN equals itself and -0.0 is not 0.0. Wide ones compare sooner."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8)
    return data.view(torch.int64) if data.numel() % 8 == 0 and data.storage_offset() % 8 == 0 else data
