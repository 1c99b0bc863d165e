"""Building C++ with Inductor's toolchain, and loading what was built without importing Inductor."""

import functools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch


@functools.cache
def build(source: str, machine: str, flags: tuple[str, ...] = ()) -> Callable[[], bytes]:
    """Start to build a shared library, once a process, and return what waits for it. `flags` follow Inductor's."""
    from torch._inductor import codecache, cpp_builder

    def work() -> bytes:  # Inductor's code cache would first wait for its probes of the vector instruction sets.
        options = cpp_builder.CppTorchOptions(extra_flags=flags)
        key = f"{cpp_builder.CppBuilder('o', 'i', options).get_command_line()} {torch.__version__} {machine}"
        path = Path(codecache.write(source, "cpp", extra=key)[1])
        if not (library := path.with_suffix(".so")).exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                builder = cpp_builder.CppBuilder("library", str(path), options, folder)
                builder.build()
                Path(builder.get_target_file_path()).replace(library)
        return library.read_bytes()

    pool = ThreadPoolExecutor(1)
    built = pool.submit(work)
    pool.shutdown(wait=False)
    return built.result


def load(binary: bytes, opener: Callable[[str], Any]) -> Any:
    """Open a shared library from its bytes. On Linux they stay in memory, as any folder may be mounted noexec."""
    with ExitStack() as stack:
        # The loader knows a library by its path, so each needs a new one, even where that is only a link.
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "library.so"
        if hasattr(os, "memfd_create"):
            memory = stack.enter_context(open(os.memfd_create("fxgraft"), "wb"))
            path.symlink_to(f"/proc/self/fd/{memory.fileno()}")
        path.write_bytes(binary)
        return opener(str(path))
