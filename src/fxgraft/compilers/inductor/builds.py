"""The C++ of a piece as one build that runs in the background, and a built piece that loads without Inductor.

Left alone, Inductor starts a compiler for each kernel, most of whose time goes into headers, and waits for them before
it looks at the next piece.
"""

from __future__ import annotations

import ctypes
import functools
import re
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from fxgraft._torch import native, versions
from fxgraft.compilers.inductor import plans
from fxgraft.compilers.inductor.config import custom_pass
from fxgraft.compilers.inductor.lean_call import lean_call

SCHEDULER_HOOK = "_pre_fusion_custom_pass"

_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
_THREAD_COUNT = re.compile(r"(#pragma omp parallel) num_threads\((\d+)\)")
_HEADER = f"from {__name__} import Build; async_compile = fxgraft_build = Build(async_compile)"
_INDUCTOR_IMPORT = re.compile(r"^from torch\._inductor\S* import (?:\w+ as )?(\w+)$", re.MULTILINE)
_MOST_KERNELS = 12
"""In one compiler run. A large piece gets several, side by side."""

CppKernel = tuple[Sequence[str], str]
"""The types of its arguments, and its source."""


def scheduler_hook(any_threads: bool) -> Any:
    """Return a hook that has the module which Inductor is writing hand its kernels to a `Build`."""
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    lines = [_HEADER, f"fxgraft_build.any_threads = {any_threads}"]

    def run(nodes: list[Any]) -> list[Any]:
        if type(V.graph) is GraphLowering and not V.graph.cpp_wrapper:
            V.graph.wrapper_code.header.writelines(lines)
        return nodes

    return custom_pass(run, lines.__repr__, "CustomSchedulerPass" if versions.at_least(2, 13) else "CustomGraphPass")


class Build:
    """Takes the place of `async_compile` in a module of Inductor's. With `binaries`, nothing is left to compile.

    The first of those is the runner, through which every kernel is called.
    """

    any_threads = False
    """Whether the kernels are to run on as many threads as torch has at each call."""

    def __init__(self, stock: Any, binaries: Sequence[bytes] | None = None) -> None:
        self._stock, self.binaries = stock, binaries
        self._kernels: list[CppKernel] = []
        self._started: list[Callable[[], bytes]] = []
        self._functions: list[Callable[..., Any]] | None = None
        self.named: dict[str, plans.Kernel] = {}
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def cpp_pybinding(self, argtypes: Sequence[str], source: str) -> Callable[..., Any]:
        self._kernels.append((argtypes, _for_any_threads(source) if self.any_threads else source))
        return functools.partial(self._first_call, len(self._kernels) - 1)

    def wait(self, scope: dict[str, Any]) -> None:
        self._scope = scope
        self._batches = [self._kernels[at : at + _MOST_KERNELS] for at in range(0, len(self._kernels), _MOST_KERNELS)]
        if self.binaries is None:
            self._started = [plans.build_runner(), *(_start(batch, self._stock.submit) for batch in self._batches)]
            self._stock.wait(scope)

    def finish(self) -> list[Callable[..., Any]]:
        """Wait for the compiler, put the kernels into the module, and return them."""
        with self._lock:
            if self._functions is None:
                if self.binaries is None:
                    self.binaries = [wait() for wait in self._started]
                self.runner, kernels = plans.load_runner(self.binaries[0]), []
                for binary, batch in zip(self.binaries[1:], self._batches, strict=True):
                    library = native.load(binary, ctypes.CDLL)
                    for index, (argtypes, _) in enumerate(batch):
                        address: Any = ctypes.cast(library[f"boxed_{index}"], ctypes.c_void_p).value
                        kernels.append(plans.Kernel(address, argtypes))
                functions = [plans.as_function(kernel, self.runner) for kernel in kernels]
                for name, value in list(self._scope.items()):
                    if isinstance(value, functools.partial) and value.func == self._first_call:
                        self._scope[name], self.named[name] = functions[value.args[0]], kernels[value.args[0]]
                self._functions = functions
            return self._functions

    def _first_call(self, index: int, *args: Any) -> Any:
        return self.finish()[index](*args)


def _for_any_threads(source: str) -> str:
    """Take the thread count out of a kernel. Inductor's `dynamic_threads` would also start threads for tiny loops.

    A reduction with an accumulator for each thread may get fewer threads, but no more. A template that divides its
    work by thread keeps its count.
    """
    uses = set(re.findall(r"\[tid\]|\btid\b|omp_get_\w+", source.replace("int tid = omp_get_thread_num();", "")))
    if uses - {"[tid]"}:
        return source
    return _THREAD_COUNT.sub(r"\1 num_threads(std::min(\2, omp_get_max_threads()))" if uses else r"\1", source)


def _start(kernels: Sequence[CppKernel], submit: Callable[..., Any]) -> Callable[[], bytes]:
    """Start one build, in which each kernel gets a namespace of its own, and an entry that takes an array of words."""
    from torch._inductor.async_compile import get_compile_threads

    parts = []
    for index, (argtypes, source) in enumerate(kernels):
        arguments = ", ".join(
            f"*(const double*)(words + {at})" if kind in ("float", "const float") else f"({kind})words[{at}]"
            for at, kind in enumerate(argtypes)
        )
        entry = f'extern "C" void boxed_{index}(const uint64_t* words) {{ kernel({arguments}); }}'
        parts.append(f"namespace scope_{index} {{\n#define kernel kernel_{index}\n{source}{entry}\n#undef kernel\n}}\n")
    text = "".join(parts)
    includes = "\n".join(dict.fromkeys(line.strip() for line in _INCLUDE.findall(text)))
    # With one thread, `submit` would run the build at once, and that waits for a lock which its caller holds.
    in_background = submit if get_compile_threads() > 1 else None
    return _code_cache().load_async(f"{includes}\n{_INCLUDE.sub('', text)}", submit_fn=in_background)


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


class BuiltPiece:
    """Calls the module that Inductor wrote for a piece on the CPU directly. It can be pickled."""

    def __init__(
        self, scope: dict[str, Any], source: str, constants: Mapping[str, Any], held: Sequence[Any], trusts_inputs: bool
    ) -> None:
        self.source, self._scope, self._constants, self._held = source, scope, constants, held
        self._trusts_inputs = trusts_inputs

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        self.finish()
        build = self._scope["fxgraft_build"]
        return lean_call(self._scope, self.source, build.named, build.runner, self._trusts_inputs)

    def __call__(self, *args: Any) -> Sequence[Any]:
        # What a dispatch mode raised, a Ctrl-C too, would not pass through torch's C ABI.
        return (self._scope["call"] if torch._C._len_torch_dispatch_stack() else self._call)([*self._held, *args])

    def finish(self) -> None:
        self._scope["fxgraft_build"].finish()

    def __reduce__(self) -> Any:
        self.finish()
        names = set(re.findall(r"\bextern_kernels\.(\w+)", self.source))
        externs = {name: getattr(self._scope["extern_kernels"], name) for name in sorted(names)}
        binaries = list(self._scope["fxgraft_build"].binaries)
        return _load, (self.source, binaries, externs, dict(self._constants), self._held, self._trusts_inputs)


def is_self_contained(source: str) -> bool:
    """Return whether a module's only kernels are those that its `Build` has."""
    return _HEADER in source and set(re.findall(r"\basync_compile\.(\w+)\(", source)) <= {"cpp_pybinding", "wait"}


def _load(
    source: str, binaries: list[bytes], externs: dict[str, Any], constants: dict[str, Any], *rest: Any
) -> BuiltPiece:
    """Rebuild a pickled piece without the imports that it does not need: Inductor's would take most of a warm start."""
    build = Build(None, binaries)
    scope = {"AsyncCompile": lambda: build, "extern_kernels": types.SimpleNamespace(**externs), "__name__": __name__}

    def if_needed(line: re.Match[str]) -> str:
        return line[0] if line[1] not in scope and re.search(rf"\b{line[1]}[(.]", source) else ""

    exec(_INDUCTOR_IMPORT.sub(if_needed, source.replace(_HEADER, "fxgraft_build = async_compile")), scope)
    scope.update(constants)
    build.finish()
    return BuiltPiece(scope, source, constants, *rest)
