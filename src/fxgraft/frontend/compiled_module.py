"""What `fg.compile` returns for a module: the same module, seen through a subclass whose calls are compiled."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxgraft.frontend.methods import Methods
from fxgraft.frontend.starter import STARTER, Starter
from fxgraft.runtime.cuda_graphs import for_decoding


def compiled_module(starter: Starter, again: Callable[[nn.Module], nn.Module]) -> Any:
    """Return the only instance of a subclass. What asks for another, as a `Sequential`'s slice, gets a plain one."""
    model: nn.Module = starter.model
    kind, methods = type(model), Methods(starter)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return starter(*args, **kwargs)

    added: dict[str, Any] = {
        **methods.descriptors(),
        STARTER: starter,
        "forward": _Forward(starter),
        "__call__": __call__,
        "__new__": staticmethod(lambda _, /, *args, **kwargs: kind.__new__(kind)),
        # A parametrization gives the model another class, which has the properties.
        "__getattr__": lambda self, name: methods.wrapped(getattr(model, name)),
        "__setattr__": lambda self, name, value: setattr(model, name, value),
        "__delattr__": lambda self, name: delattr(model, name),
        "__reduce_ex__": lambda self, protocol: (again, (model,)),
        "__copy__": lambda self: again(copy.copy(model)),
        "__deepcopy__": lambda self, memo: again(copy.deepcopy(model, memo)),
    }
    # These note down the module that they are called on, or change its class. That must outlive the compiled object.
    for name in [name for name in dir(kind) if re.fullmatch(r"_?register_\w*hook|recompile", name)]:
        added[name] = property(lambda self, name=name: getattr(model, name))  # type: ignore[misc]
    if hasattr(kind, "get_compiled_call"):  # Transformers would put stock `torch.compile` around the backend.
        added["get_compiled_call"] = property(lambda self: types.MethodType(for_decoding, self))
    added |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    added["__class__"] = property(lambda self: type(model))
    makes_plain = type("Compiled", (type(kind),), {"__call__": lambda _, /, *args, **kwargs: kind(*args, **kwargs)})
    subclass = makes_plain(kind.__name__, (_Unannounced, kind), added)
    compiled: Any = object.__new__(subclass)
    object.__setattr__(compiled, "__dict__", vars(model))
    return compiled


class _Unannounced:
    """Keeps the other bases, when it is the first, from registering the subclass or wrapping its methods."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Forward:
    """Gives the compiled object's `forward`: whatever the model's is at the time, compiled."""

    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._latest: tuple[Any, Any] = None, None

    def __get__(self, compiled: Any, owner: type | None = None) -> Any:
        eager = self._starter.model.forward
        if torch.compiler.is_dynamo_compiling():
            return eager
        if eager != self._latest[0]:
            self._latest = eager, _as_method(eager, Starter(eager, self._starter.options, self._starter.starts))
        return self._latest[1] if compiled is None else types.MethodType(self._latest[1], compiled)

    def __set__(self, compiled: Any, value: Any) -> None:
        self._starter.model.forward = value


def _as_method(eager: Any, starter: Starter) -> Any:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return starter(*args, **kwargs)

    if inspect.ismethod(eager):
        return functools.wraps(eager.__func__, updated=())(forward)
    with contextlib.suppress(ValueError):  # A builtin may have no signature.
        own = inspect.Parameter("__compiled", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = inspect.Signature([own, *inspect.signature(eager).parameters.values()])  # type: ignore[attr-defined]
    return forward
