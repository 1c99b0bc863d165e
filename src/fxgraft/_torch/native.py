"""Building C++ with Inductor's toolchain: its compiler, its OpenMP and its cache on disk."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence


def load_library(source: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Builds `source` for this CPU, unless it is cached, and loads it. `flags` come after Inductor's own."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load_async(source, extra_flags=tuple(flags))()
