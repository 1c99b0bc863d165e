"""The C++ of a piece as one build that runs in the background, and a built piece that loads without Inductor.

Left alone, Inductor starts a compiler for each kernel, most of whose time goes into headers, and waits for them before
it looks at the next piece.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxgraft._torch import native, storages, versions
from fxgraft.compilers.inductor.config import custom_pass
from fxgraft.compilers.inductor.lean_call import lean_call

SCHEDULER_HOOK = "_pre_fusion_custom_pass"

_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
_THREAD_COUNT = re.compile(r"(#pragma omp parallel) num_threads\((\d+)\)")
_HEADER = f"from {__name__} import Build; async_compile = fxgraft_build = Build(async_compile)"
_INDUCTOR_IMPORT = re.compile(r"^from torch\._inductor\S* import (?:\w+ as )?(\w+)$", re.MULTILINE)
_READ_ARG = f"""
template <typename T> static inline T read_arg(PyObject* args, size_t n) {{
    static PyObject* home = PyImport_ImportModule("{storages.__name__}");
    static PyObject* address_of = PyObject_GetAttrString(home, "address_for_reading");
    PyObject* address = PyObject_CallOneArg(address_of, PyTuple_GET_ITEM(args, n));
    if (!address) throw std::runtime_error("expected a tensor that has data");
    void* pointer = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return static_cast<T>(pointer);
}}
"""
"""Inductor takes every pointer as one to write through, after which a prepared weight would count as changed."""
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
    """Takes the place of `async_compile` in a module of Inductor's. With `binaries`, nothing is left to compile."""

    any_threads = False
    """Whether the kernels are to run on as many threads as torch has at each call."""

    def __init__(self, stock: Any, binaries: Sequence[bytes] | None = None) -> None:
        self._stock, self.binaries = stock, binaries
        self._kernels: list[CppKernel] = []
        self._started: list[Callable[[], bytes]] = []
        self._functions: list[Callable[..., Any]] | None = None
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
            self._started = [_start(batch, self._stock.submit) for batch in self._batches]
            self._stock.wait(scope)

    def finish(self) -> list[Callable[..., Any]]:
        """Wait for the compiler, put the kernels into the module, and return them."""
        with self._lock:
            if self._functions is None:
                if self.binaries is None:
                    self.binaries = [wait() for wait in self._started]
                functions = []
                for binary, batch in zip(self.binaries, self._batches, strict=True):
                    functions += native.load(binary, functools.partial(_functions_in, len(batch)))
                for name, value in list(self._scope.items()):
                    if isinstance(value, functools.partial) and value.func == self._first_call:
                        self._scope[name] = functions[value.args[0]]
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


def _entry(index: int) -> str:
    return f"kernel_{index}" if index else "kernel"


def _start(kernels: Sequence[CppKernel], submit: Callable[..., Any]) -> Callable[[], bytes]:
    """Start one build, in which each kernel gets Inductor's own bindings and a namespace of its own."""
    from torch._inductor.async_compile import get_compile_threads
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings

    parts = []
    for index, (argtypes, source) in enumerate(kernels):
        name = _entry(index)
        arguments = ", ".join(f"{_parser(kind)}(args, {at})" for at, kind in enumerate(argtypes))
        bindings = Bindings.suffix_template.format(
            arg_len=len(argtypes),
            call_entry_func=Bindings.call_entry_function.format(arguments),
            entry_func=name,
            extra_parse_arg=_READ_ARG,
        )
        parts.append(f"namespace {name}_scope {{\n#define kernel {name}\n{source}{bindings}\n#undef kernel\n}}\n")
    text = "".join(parts)
    includes = "\n".join(dict.fromkeys(line.strip() for line in _INCLUDE.findall(text)))
    # With one thread, `submit` would run the build at once, and that waits for a lock which its caller holds.
    in_background = submit if get_compile_threads() > 1 else None
    return native.giving_bytes(Bindings).load_async(f"{includes}\n{_INCLUDE.sub('', text)}", submit_fn=in_background)


def _parser(kind: str) -> str:
    is_read = kind.startswith("const ") and kind.endswith("*")
    return f"read_arg<{kind}>" if is_read else f"parse_arg<{kind.replace('const ', '')}>"


def _functions_in(count: int, path: str) -> list[Callable[..., Any]]:
    # The bindings look there for the function that gives a tensor's address; Inductor sets it in the same way.
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    specs: list[Any] = [importlib.util.spec_from_file_location(_entry(index), path) for index in range(count)]
    return [getattr(importlib.util.module_from_spec(spec), spec.name) for spec in specs]


class BuiltPiece:
    """Calls the module that Inductor wrote for a piece on the CPU directly. It can be pickled."""

    def __init__(
        self, scope: dict[str, Any], source: str, constants: Mapping[str, Any], held: Sequence[Any], trusts_inputs: bool
    ) -> None:
        self.source, self._scope, self._constants, self._held = source, scope, constants, held
        self._trusts_inputs, self._call = trusts_inputs, lean_call(scope, source, trusts_inputs)

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._call([*self._held, *args])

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
