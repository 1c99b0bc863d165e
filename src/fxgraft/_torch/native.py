"""Building C++ with Inductor's toolchain, and loading what was built without importing Inductor."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

Library = TypeVar("Library")


def build(source: str, flags: Sequence[str] = ()) -> Callable[[], bytes]:
    """Starts to build a shared library for this CPU, once a process. What it returns waits for that.

    `flags` come after Inductor's own.
    """
    from torch._inductor.codecache import CppCodeCache

    pool = ThreadPoolExecutor(1)
    library = CppCodeCache.load_async(source, submit_fn=pool.submit, extra_flags=tuple(flags))
    pool.shutdown(wait=False)
    return lambda: Path(library()._name).read_bytes()


def load(binary: bytes, opener: Callable[[str], Library]) -> Library:
    """Opens a shared library from its bytes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "library.so"
        path.write_bytes(binary)
        return opener(str(path))
