"""Putting off Python's full garbage collections during a compile.

Each walks all the objects of torch and the model's library, and together they took a sixth of a cold start.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30

_lock = threading.Lock()
_found: list[int] = []
"""The user's threshold, once for each block that is open in any thread."""


@contextmanager
def young_collections_only() -> Iterator[None]:
    with _lock:
        young, middle, full = gc.get_threshold()
        _found.append(_found[0] if _found else full)
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        with _lock:
            full = _found.pop()
            if not _found:
                gc.set_threshold(*gc.get_threshold()[:2], full)
