"""Keeping Python's garbage collector and its frame allocator from slowing a compile.

A full collection walks all the objects of torch and the model's library, and those took a sixth of a cold start.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_NEVER = 1 << 30
_NEW_OBJECTS = 100_000
"""How many a compile may make before they are walked. With more, other threads' garbage would pile up."""

_lock = threading.Lock()
_open: list[int] = []
"""The young threshold that each block asks for, of those that are open in any thread."""
_found = [0, 0, 0]
"""The user's thresholds."""
_ours = [-1, -1, -1]


@contextmanager
def young_collections_only(new_objects: int = 0) -> Iterator[None]:
    """Put off full collections for a block, and young ones until it has made `new_objects`."""
    with _lock:
        _open.append(new_objects)
        _set_thresholds()
    try:
        yield
    finally:
        with _lock:
            _open.remove(new_objects)
            _set_thresholds()


def _set_thresholds() -> None:
    for at, threshold in enumerate(gc.get_threshold()):
        if threshold != _ours[at]:  # The user may set one in the middle of a block too.
            _found[at] = threshold
    young, middle, full = _found
    gc.set_threshold(young and max([young, *_open]), middle, _NEVER if _open else full)
    _ours[:] = gc.get_threshold()


def run_compile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, with few collections, and with a megabyte of Python's frame stack set aside for it.

    CPython maps that stack in chunks of 16 KB, and unmaps each as soon as it is empty. A compile crosses their
    edges some 100,000 times. A frame that is too large for a chunk, as this one is, gets one with as much to spare.
    """
    with young_collections_only(_NEW_OBJECTS):
        return function(*args, **kwargs)


run_compile.__code__ = run_compile.__code__.replace(co_stacksize=1 << 17)


def forget_pending_collection() -> None:
    """Start the collector's counts afresh, lest all that a compile has kept brings on a full collection at once."""
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
