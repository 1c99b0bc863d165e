"""The methods of a compiled module, such as `generate`, which call the model or its parts many times.

While one runs, a call of a part, such as an encoder or a wrapper's inner model, is compiled too. That holds only in the
thread that called the method, and no object is swapped for another, so the original model stays eager.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxgraft.capture import module_calls
from fxgraft.frontend.starter import IN_CALL, STARTER, Starter, running_method
from fxgraft.runtime.collector import forget_pending_collection, young_collections_only
from fxgraft.runtime.cuda_graphs import for_decoding
from fxgraft.runtime.required import as_one_call

_STACKS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class Methods:
    """Runs the methods of one compiled module, and holds what is compiled for its parts."""

    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._paths: dict[int, str] = {}
        self.starters: dict[int, Starter] = {}

    def descriptors(self) -> dict[str, Any]:
        """Return what stands for each public method that the model's class adds to those of `nn.Module`."""
        kind = type(self._starter.model)
        names = [name for name in dir(kind) if not name.startswith("_") and not hasattr(nn.Module, name)]
        return {name: _Method(self, name) for name in names if inspect.isfunction(inspect.getattr_static(kind, name))}

    def wrapped(self, value: Any) -> Any:
        """Return a method of a module as one that compiles the parts it calls. Any other value stays as it is."""
        if torch.compiler.is_dynamo_compiling() or running_method.get() is not None:
            return value
        if not (inspect.ismethod(value) and isinstance(value.__self__, nn.Module)) or hasattr(
            nn.Module, value.__name__
        ):
            return value

        @functools.wraps(value.__func__)
        def method(owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return value(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else self._run(value, args, kwargs)

        return method.__get__(value.__self__)

    def call_part(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(part) in self._paths:
            if id(part) not in self.starters:
                path, options = self._paths[id(part)], dataclasses.replace(self._starter.options, dropped=None)
                options = dataclasses.replace(options, backend=options.backend.for_part(path), dims=None, part=path)
                self.starters.setdefault(id(part), Starter(part, options, self._starter.starts))
            return self.starters[id(part)](*args, **kwargs)
        token = running_method.set(IN_CALL)
        try:
            return module_calls.call_plainly(part, args, kwargs)
        finally:
            running_method.reset(token)

    def _run(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, required = self._starter.model, self._starter.options.backend.required
        parts = dict(_parts(model, ""))
        self._paths = {id(part): path for path, part in parts.items()}
        self.starters = {key: starter for key, starter in self.starters.items() if key in self._paths}
        around: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if (jobs := self._starter.options.jobs) is not None:
            around = jobs.request()
        elif not self._starter.starts:
            around = _collecting_later(self._starter)
        token = running_method.set(self)
        try:
            with module_calls.overridden([model, *parts.values()], _OVERRIDES), as_one_call(required), around:
                return method(*args, **kwargs)
        finally:
            running_method.reset(token)


class _Method:
    """Gives whatever the model's class has under a name at the time, `wrapped`."""

    def __init__(self, methods: Methods, name: str) -> None:
        self._methods, self._name = methods, name

    def __get__(self, compiled: Any, owner: type) -> Any:
        return self._methods.wrapped(getattr(super(owner, owner if compiled is None else compiled), self._name))


@contextlib.contextmanager
def _collecting_later(starter: Starter) -> Iterator[None]:
    """Put off full garbage collections for a block. If it has captured, spare the next request one too."""
    with young_collections_only():
        yield
        if not all(start.warm for start in starter.starts):
            forget_pending_collection()


def _parts(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the submodules that have submodules. A layer of a stack is not worth a capture of its own."""
    for name, child in () if isinstance(module, _STACKS) else module.named_children():
        if next(child.children(), None) is not None and STARTER not in vars(type(child)):
            yield prefix + name, child
            yield from _parts(child, f"{prefix}{name}.")


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or not isinstance(methods := running_method.get(), Methods):
        return module_calls.call_plainly(module, args, kwargs)
    return methods.call_part(module, args, kwargs)


def _get_compiled_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep transformers from putting stock `torch.compile` around an inner model."""
    get = for_decoding if isinstance(running_method.get(), Methods) else type(module).get_compiled_call
    return get(module, *args, **kwargs)


_OVERRIDES = {module_calls.CALL: _call, "get_compiled_call": _get_compiled_call}
