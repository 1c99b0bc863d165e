"""Telling whether a tensor has been written, for code that keeps something computed from it.

The version counter misses a write through `.data` and batch norm's update of its statistics. So the storage is flagged
copy-on-write, which costs nothing, and which torch undoes whenever it hands out a pointer to write through. That shows
nothing if such a pointer may be out already, as for a memory-mapped file or a NumPy view. There the contents are
compared with a copy. So are those of a tensor that is no parameter: programs do resize buffers, and torch cannot write
to a storage again that was resized under the flag.
"""

from __future__ import annotations

import functools
import re
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from fxgraft._torch import fakes, storages
from fxgraft._torch.counters import version_of

_CHECKPOINT = re.compile(r"(?m)^(\w+)-(\w+) r..p .*(?:\.safetensors|\.bin|\.pth?|\.ckpt|/blobs/[0-9a-f]{64})$")
"""A hub's cache names a file by its hash."""
_SMALL_BYTES = 2**14
"""Up to this size a copy is kept in any case, so that a pointer that was taken only to read is no false alarm."""
_LOOKS_PER_TRY = 16
"""A watch that compares a large copy tries the flag again this often, and frees the copy if it stays up as long."""


class WriteWatch:
    """Notes a dense tensor's values as they are now. It keeps neither the tensor nor its memory alive.

    Make the watch first, and then compute from the tensor. Any number of watches of one tensor are independent.

        watch, packed = WriteWatch(weight), pack(weight)
        ...
        if watch.changed(weight):
            watch, packed = WriteWatch(weight), pack(weight)
    """

    def __init__(self, tensor: torch.Tensor, compare: bool = False) -> None:
        """With `compare`, start with a copy in any case: that is for a tensor whose readers keep clearing the flag."""
        self._flag = None if compare else _Flag.raised_on(tensor)
        self._stamp, self._looks = _stamp(tensor), 0
        self._copy = _bits(tensor).clone() if self._flag is None or tensor.nbytes <= _SMALL_BYTES else None

    @property
    def is_slow(self) -> bool:
        """Tell whether it keeps a large copy to compare with."""
        return self._copy is not None and self._copy.nbytes > _SMALL_BYTES

    def snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a clone, with which any code may do anything. A flagged tensor's is made only when it is needed."""
        return tensor.detach().clone() if self._flag is None else storages.lazy_clone(tensor.detach())

    def forget(self) -> None:
        """Stop watching, and free the copy."""
        self._flag = self._copy = None

    def changed(self, tensor: torch.Tensor) -> bool:
        """Return False only if `tensor` holds the values that were noted. True can be a false alarm."""
        flag, copy, stamp = self._flag, self._copy, _stamp(tensor)
        self._looks += 1
        is_due = self._looks % _LOOKS_PER_TRY == 0 and self.is_slow
        # In this order, since another thread retires a flag before it raises the next.
        if flag is not None and storages.is_copy_on_write(tensor) and flag.is_current and stamp == self._stamp:
            if is_due:
                self._copy = None
            return False
        if copy is None or stamp[-2:] != self._stamp[-2:]:
            return True
        flag = _Flag.raised_on(tensor) if is_due else None  # Before comparing, so that no write falls in between.
        if not torch.equal(_bits(tensor), copy):
            return True
        if flag is not None:
            self._flag, self._stamp = flag, stamp
        return False


class WatchGroup:
    """Looks at many watches at once. Each comes with the position of its tensor, which is unchanged so far."""

    def __init__(self, watches: Sequence[tuple[int, WriteWatch]], tensors: Sequence[torch.Tensor]) -> None:
        self._retired = _Flag.retired
        is_flagged = [
            not watch.is_slow and (flag := watch._flag) and flag.is_current and storages.is_copy_on_write(tensors[at])
            for at, watch in watches
        ]
        self._flagged = [at for (at, _), flagged in zip(watches, is_flagged, strict=True) if flagged]
        self._compared: list[tuple[int, WriteWatch]] = []
        rows: dict[Hashable, list[tuple[int, torch.Tensor]]] = {}
        for at, watch in [pair for pair, flagged in zip(watches, is_flagged, strict=True) if not flagged]:
            if tensors[at].dim() == 1 and watch._copy is not None and not watch.is_slow:
                rows.setdefault((tensors[at].dtype, tensors[at].device), []).append((at, watch._copy.view(torch.uint8)))
            else:
                self._compared.append((at, watch))
        # Short rows, such as batch norm's statistics, are compared in one go.
        self._rows = [([at for at, _ in row], _bits(torch.cat([copy for _, copy in row]))) for row in rows.values()]

    def is_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Return True only if no watch has seen a change. The tensors must lie where they did."""
        return (
            all(map(storages.is_copy_on_write, map(tensors.__getitem__, self._flagged)))
            and _Flag.retired == self._retired
            and not any(watch.changed(tensors[at]) for at, watch in self._compared)
            and all(torch.equal(_bits(torch.cat([tensors[at] for at in row])), copy) for row, copy in self._rows)
        )


def could_be_cheap(tensor: torch.Tensor) -> bool:
    """Return whether a watch would need no large copy, after `make_watchable`. The tensor is left as it is."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.nbytes <= _SMALL_BYTES or _Flag.is_raised_on(tensor):
        return True
    return _is_alone(tensor) and (tensor.untyped_storage().resizable() or _is_in_checkpoint(tensor))


def make_watchable(tensor: torch.Tensor) -> None:
    """Copy a parameter that is mapped from a checkpoint into memory of torch's, if nothing else can tell."""
    if _is_alone(tensor) and not tensor.untyped_storage().resizable() and _is_in_checkpoint(tensor):
        tensor.data = tensor.data.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.data)


def _is_alone(tensor: torch.Tensor) -> bool:
    """Return whether it is a parameter whose memory no other tensor or process holds."""
    is_shared = tensor.is_cpu and tensor.is_shared()
    return type(tensor) is torch.nn.Parameter and not is_shared and not storages.has_other_holders(tensor)


def _is_in_checkpoint(tensor: torch.Tensor) -> bool:
    address, mappings = storages.address_for_reading(tensor), _mapped_checkpoints(round(time.monotonic() * 4))
    return not tensor.is_inference() and any(address in mapping for mapping in mappings)


@functools.lru_cache(maxsize=1)
def _mapped_checkpoints(moment: int) -> list[range]:
    """Return the addresses of private mappings of checkpoint files, as Linux lists them at this moment."""
    maps = Path("/proc/self/maps")
    found = _CHECKPOINT.findall(maps.read_text(errors="replace")) if maps.exists() else []
    return [range(int(start, 16), int(stop, 16)) for start, stop in found]


class _Flag:
    """One stretch of time for which a storage has stayed copy-on-write. All watches made in it share it."""

    _current: ClassVar[weakref.WeakValueDictionary[int, _Flag]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()
    retired = 0

    def __init__(self, tensor: torch.Tensor) -> None:
        self.is_current = True
        self._storage = weakref.ref(tensor.untyped_storage())
        self._address = fakes.storage_of(tensor)  # While this weak reference lives, no other storage gets the address.
        tensor.untyped_storage().resize_ = functools.partial(_resize, self._storage)  # type: ignore[method-assign]

    def __del__(self) -> None:
        if self.is_current and (storage := self._storage()) is not None:
            storage.data_ptr()  # This clears the flag.

    @classmethod
    def is_raised_on(cls, tensor: torch.Tensor) -> bool:
        return fakes.storage_address(tensor) in cls._current and storages.is_copy_on_write(tensor)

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
                cls.retired += 1
            # A storage stops being resizable when NumPy gets a view of it. One that torch did not allocate never is.
            is_private = tensor.untyped_storage().resizable() and _is_alone(tensor)
            if not is_private or not storages.set_copy_on_write(tensor):
                return None
            cls._current[address] = flag = cls(tensor)
            return flag


def _resize(reference: weakref.ref[torch.UntypedStorage], size: int) -> torch.UntypedStorage:
    """Resize a storage after clearing its flag. Offloading frees weights so, and torch would then fail to write."""
    storage: Any = reference()
    storage.data_ptr()
    return torch.UntypedStorage.resize_(storage, size)


def _stamp(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Where the tensor's elements lie, and at the end its shape and dtype."""
    place = fakes.storage_address(tensor), tensor.storage_offset(), tensor.stride()
    return place, version_of(tensor), tensor.shape, tensor.dtype


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as integers, so that NaN equals itself and -0.0 is not 0.0. Wide ones compare sooner."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8)
    return data.view(torch.int64) if data.numel() % 8 == 0 and data.storage_offset() % 8 == 0 else data
