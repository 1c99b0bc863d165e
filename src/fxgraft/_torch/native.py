"""Building C++ with Inductor's toolchain, and loading what was built without importing Inductor."""

import functools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch


@functools.cache
def build(source: str, machine: str, flags: tuple[str, ...] = ()) -> Callable[[], bytes]:
    """Start to build a shared library, once a process, and return what waits for it. `flags` follow Inductor's."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(_prepared(source, machine, flags)).result
    except (RuntimeError, OSError) as error:  # As where there is no compiler.
        failed: Future[bytes] = Future()
        failed.set_exception(error)
        return failed.result
    finally:
        pool.shutdown(wait=False)


def _prepared(source: str, machine: str, flags: tuple[str, ...]) -> Callable[[], bytes]:
    """Do all but run the compiler. Beside a busy thread, each system call here would wait 5 ms for the GIL.

    Inductor's code cache is not used, as it would first wait for its probes of the vector instruction sets.
    """
    from torch._inductor import codecache, cpp_builder

    options = cpp_builder.CppTorchOptions(extra_flags=flags)
    key = f"{cpp_builder.CppBuilder('o', 'i', options).get_command_line()} {torch.__version__} {machine}"
    path = Path(codecache.write(source, "cpp", extra=key)[1])
    if (library := path.with_suffix(".so")).exists():
        return library.read_bytes
    folder = tempfile.TemporaryDirectory(dir=path.parent)
    builder = cpp_builder.CppBuilder("library", str(path), options, folder.name)

    def run() -> bytes:
        with folder:
            builder.build()
            return Path(builder.get_target_file_path()).replace(library).read_bytes()

    return run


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
