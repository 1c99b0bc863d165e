"""The C++ kernels of a graph's pieces as few builds, which run in the background.

Left alone, Inductor starts a compiler for each kernel, most of whose time goes into headers, and waits for them before
it looks at the next piece.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from fxgraft._torch import native, toolchain, versions

_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
_MOST_KERNELS = 12
"""In one compiler run. A large graph gets several, side by side."""

CppKernel = tuple[tuple[str, ...], str]
"""The types of its arguments, and its source."""
Built = tuple[bytes, int]
"""A library, and the number of a kernel in it."""

_open: contextvars.ContextVar[list[Batch] | None] = contextvars.ContextVar("open_batches", default=None)


class Batch:
    """Collects kernels for one build, under the settings that Inductor has when it is made."""

    def __init__(self, submit: Callable[..., Any]) -> None:
        self._submit, self._context = submit, contextvars.copy_context()
        self.kernels: dict[CppKernel, int] = {}
        self.started: Callable[[], bytes] | None = None

    def start(self) -> Callable[[], bytes]:
        """Start the build if it has not started, and return what waits for it."""
        from torch._inductor.async_compile import get_compile_threads

        if self.started is None:
            if get_compile_threads() <= 1:  # `submit` would build at once, and wait for a lock that its caller holds.
                self.started = self._context.run(self._loader)
            elif _settings_go_along():
                self.started = self._submit(lambda: self._context.run(self._loader)()).result
            else:
                self.started = self._loader(self._submit)
        return self.started

    def _loader(self, submit: Callable[..., Any] | None = None) -> Callable[[], bytes]:
        text = "".join(_boxed(*kernel, index) for kernel, index in self.kernels.items())
        includes = "\n".join(dict.fromkeys(line.strip() for line in _INCLUDE.findall(text)))
        toolchain.wait()
        return _code_cache().load_async(f"{includes}\n{_INCLUDE.sub('', text)}", submit_fn=submit)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Have the kernels that are added in a block share builds. An inner block leaves that to the outer one."""
    if _open.get() is not None:
        yield
        return
    batches: list[Batch] = []
    token = _open.set(batches)
    try:
        yield
    finally:
        _open.reset(token)
    for batch in batches:
        batch.start()


def across_pieces() -> contextlib.AbstractContextManager[None]:
    return together() if _settings_go_along() else contextlib.nullcontext()


def add(kernel: CppKernel, submit: Callable[..., Any]) -> Callable[[], Built]:
    """Add a kernel within `together`, and return what waits for it."""
    batches: Any = _open.get()
    if not batches or batches[-1].started:
        batches.append(Batch(submit))
    batch = batches[-1]
    index = batch.kernels.setdefault(kernel, len(batch.kernels))
    if len(batch.kernels) == _MOST_KERNELS:
        batch.start()
    return lambda: (batch.start()(), index)


def address_of(built: Built) -> int:
    """Return the address of a function that takes the kernel's arguments as an array of words."""
    return ctypes.cast(_opened(built[0])[f"boxed_{built[1]}"], ctypes.c_void_p).value or 0


@functools.cache
def _opened(binary: bytes) -> Any:
    return native.load(binary, ctypes.CDLL)


def _settings_go_along() -> bool:
    """Return whether Inductor keeps its settings in context variables, which a later step or a thread can take."""
    return versions.at_least(2, 13)


def _boxed(argtypes: tuple[str, ...], source: str, index: int) -> str:
    arguments = ", ".join(
        f"*(const double*)(words + {at})" if kind in ("float", "const float") else f"({kind})words[{at}]"
        for at, kind in enumerate(argtypes)
    )
    entry = f'extern "C" void boxed_{index}(const uint64_t* words) {{ kernel({arguments}); }}'
    return f"namespace scope_{index} {{\n#define kernel kernel_{index}\n{source}{entry}\n#undef kernel\n}}\n"


@functools.cache
def _code_cache() -> Any:
    """Return Inductor's code cache, made to give a built library's bytes, and not to open it in the temp folder."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    class GivingBytes(CppPythonBindingsCodeCache):
        cache: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

        @classmethod
        def _load_library(cls, path: str, key: str) -> Any:
            return Path(path).read_bytes()

    return GivingBytes
