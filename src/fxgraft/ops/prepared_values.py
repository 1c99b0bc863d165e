"""The values that have been computed from weights. Each is shared by all who use it, and lives no longer than they do.

An entry is found by the memory that its weights lie in, so tied weights share it and a weight that is converted gets
another. It is emptied when that memory is freed.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import fakes
from fxgraft._torch.counters import version_of
from fxgraft.ops.write_watch import WriteWatch, make_watchable

log = logging.getLogger(__name__)

RELEASED = "fg.release_weights has freed a weight, and only what was prepared from it is left. Load the model again"

lock = threading.RLock()
_entries: weakref.WeakValueDictionary[Hashable, Entry] = weakref.WeakValueDictionary()
_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_MOST_ALARMS = 3
"""How often in a row a weight may seem changed with its version the same, before its contents are compared."""


class Entry:
    """Holds what one recipe has made of some weights."""

    def __init__(self, key: tuple[Hashable, ...], weights: Sequence[Tensor]) -> None:
        self.key, self.recipe = key, key[0]
        self.value: Any = None
        self.watches: list[WriteWatch] | None = None
        self.versions: list[Any] = []
        self.alarms = [0] * len(weights)
        self.addresses = list(map(fakes.storage_address, weights))
        self.sizes = [weight.nbytes for weight in weights]
        self.released: set[int] = set()
        """The positions of the weights whose memory has been given up, and which therefore cannot change."""
        this = weakref.ref(self)
        self._storages = [weakref.ref(weight.untyped_storage(), lambda _: _drop(this())) for weight in weights]

    def is_current(self, weights: Sequence[Tensor]) -> bool:
        pairs = enumerate(zip(self.watches or (), weights, strict=False))
        return self.watches is not None and not any(
            watch.changed(weight) for at, (watch, weight) in pairs if at not in self.released
        )


class Holder:
    """Keeps entries alive. `shortcuts` is for its own use, and is emptied whenever any entry's value is dropped."""

    def __init__(self) -> None:
        self.entries: set[Entry] = set()
        self.shortcuts: dict[Hashable, Any] = {}
        _holders.add(self)

    def keep(self, entry: Entry) -> None:
        self.entries.add(entry)


def current(recipe: Hashable, weights: Sequence[Tensor], compute: Callable[..., Any]) -> Entry:
    """Return the entry for these weights as they are now, after calling `compute` on them if it must be."""
    with lock, torch.inference_mode(False), fakes.as_lowered():
        for weight in weights:
            make_watchable(weight)
        key = recipe, *map(_place, weights)
        entry = _entries.get(key) or _entries.setdefault(key, Entry(key, weights))
        if not entry.is_current(weights):
            if entry.released:
                raise RuntimeError("A weight has changed that is prepared together with one which has been released")
            if any(map(is_released, weights)):
                raise RuntimeError(f"This call needs a weight prepared in another way, but {RELEASED}")
            versions = list(map(version_of, weights))
            for at, watch in enumerate(entry.watches or ()):
                if watch.changed(weights[at]):
                    may_be_false = versions[at] == entry.versions[at] and not watch.is_slow
                    entry.alarms[at] = entry.alarms[at] + 1 if may_be_false else 0
            _forget_value(entry)
            watches = [WriteWatch(weight, entry.alarms[at] > _MOST_ALARMS) for at, weight in enumerate(weights)]
            entry.value = compute(*map(WriteWatch.snapshot, watches, weights))
            entry.watches, entry.versions = watches, versions
            if any(watch.is_slow for watch in watches):
                _say_it_is_slow()
        return entry


def is_released(weight: Tensor) -> bool:
    return weight.layout == torch.strided and weight.numel() > 0 and not weight.untyped_storage().nbytes()


def weights_of(entry: Entry, tensors: Iterable[Tensor]) -> list[Tensor] | None:
    """Return the entry's weights, if all are among these tensors."""
    found = {_place(tensor): tensor for tensor in tensors if fakes.storage_address(tensor) in entry.addresses}
    return [found[place] for place in entry.key[1:]] if found.keys() >= set(entry.key[1:]) else None


def made_from(addresses: Iterable[int]) -> list[Entry]:
    """Return the entries that hold a value made from memory at one of these addresses."""
    wanted = set(addresses)
    return [entry for entry in list(_entries.values()) if entry.watches and not wanted.isdisjoint(entry.addresses)]


def forget_shortcuts() -> None:
    for holder in list(_holders):
        holder.shortcuts.clear()


def _place(weight: Tensor) -> Hashable:
    return fakes.storage_address(weight), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def _forget_value(entry: Entry) -> None:
    if entry.watches is not None:
        entry.value = entry.watches = None
        forget_shortcuts()


def _drop(entry: Entry | None) -> None:
    if entry is not None:
        _entries.pop(entry.key, None)
        _forget_value(entry)
        for holder in list(_holders):
            holder.entries.discard(entry)


@functools.cache
def _say_it_is_slow() -> None:
    log.warning(
        "A prepared weight is compared with a copy at each call, for as long as a write to it could go unseen. It is "
        "no parameter, something keeps taking its data_ptr(), or its memory is shared with NumPy, another process, a "
        "loss's autograd graph or another tensor, as in a state_dict"
    )
