"""Building C++ with Inductor's toolchain, and loading what was built without importing Inductor."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fxgraft._torch import toolchain

Library = TypeVar("Library")


@functools.cache
def build(source: str, flags: tuple[str, ...] = ()) -> Callable[[], bytes]:
    """Starts to build a shared library for this CPU, once a process. What it returns waits for that.

    `flags` come after Inductor's own.
    """
    from torch._inductor.codecache import CppCodeCache

    def work() -> bytes:
        toolchain.wait()
        return Path(CppCodeCache.load(source, extra_flags=flags)._name).read_bytes()

    toolchain.prepare(header=False)
    pool = ThreadPoolExecutor(1)
    built = pool.submit(work)
    pool.shutdown(wait=False)
    return built.result


def load(binary: bytes, opener: Callable[[str], Library]) -> Library:
    """Opens a shared library from its bytes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "library.so"
        path.write_bytes(binary)
        return opener(str(path))
