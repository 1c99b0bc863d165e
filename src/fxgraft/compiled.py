"""`fg.compile`."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from fxgraft._torch.state import many_recompiles
from fxgraft.backend import Backend, shared_default
from fxgraft.runtime.dims import Dynamic, NamedDims
from fxgraft.runtime.starter import Start, Starter

Model = TypeVar("Model", bound=Callable[..., Any])

_STATE = "fxgraft_compiled"


def compile(model: Model, backend: Backend | None = None, *, dynamic: bool | Dynamic | None = None) -> Model:
    """`torch.compile`, but a repeated layer is captured once, and a warm start skips capture.

    For a module, the result is the same module seen through a subclass: it shares all attributes with the original,
    and methods that call the module, such as `generate`, run compiled code. The original stays eager.
    `dynamic` is `torch.compile`'s, or names the axes that vary, as in `{"input_ids": {1: fg.Dim("tokens", 1, 512)}}`.
    """
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"fg.compile takes an fg.Backend, or None for the default one, not {backend!r}")
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"fg.compile takes a module or a function, not {model!r}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("fg.compile cannot look into a TorchScript module: give it the module that this was made from")
    if not isinstance(dynamic, (bool, Mapping, type(None))):
        raise TypeError(f"dynamic must be True, False, None or a dict from argument names to axes, not {dynamic!r}")
    if (known := _state_of(model)) is not None:
        model = known.model
    state = _State(model, backend, dynamic)
    return _module(model, state) if isinstance(model, nn.Module) else _function(model, state)


def starts(compiled: Any) -> list[Start]:
    """How each version of what `fg.compile` returned came to run: warm or not and why, and which layers were reused."""
    return list(_required_state(compiled, "starts").starts)


def warm_up(compiled: Any, run: Callable[..., object]) -> list[Start]:
    """Calls `run` with a size for each named dimension, as keywords, across their ranges. Gives the new starts."""
    state = _required_state(compiled, "warm_up")
    if state.dims is None:
        raise ValueError("fg.warm_up needs dimensions named in fg.compile(..., dynamic={...})")
    earlier = len(state.starts)
    with many_recompiles():
        for sizes in state.dims.samples():
            run(**sizes)
    if state.dims.unseen:
        raise ValueError(f"dynamic names {', '.join(sorted(state.dims.unseen))}, but no call had a tensor there")
    return state.starts[earlier:]


class _State:
    def __init__(self, model: Any, backend: Backend | None, dynamic: bool | Dynamic | None) -> None:
        self.model, self.backend, self.dynamic = model, backend, dynamic
        self.starts: list[Start] = []
        function = model.forward if isinstance(model, nn.Module) else model
        self.dims = NamedDims(dynamic, function) if isinstance(dynamic, Mapping) else None

    def starter(self, target: Any) -> Starter:
        dynamic = None if isinstance(self.dynamic, Mapping) else self.dynamic
        return Starter(target, self.backend or shared_default(), dynamic, self.dims, self.starts)


def _required_state(compiled: Any, user: str) -> _State:
    state = _state_of(compiled)
    if state is None:
        raise TypeError(f"fg.{user} takes what fg.compile returned, not a {type(compiled).__name__}")
    return state


def _state_of(compiled: Any) -> _State | None:
    if isinstance(compiled, types.FunctionType):
        owner, state = vars(compiled).get(_STATE, (lambda: None, None))
        return state if owner() is compiled else None  # `functools.wraps` copies the entry to other functions.
    return vars(type(compiled)).get(_STATE)


def _function(model: Any, state: _State) -> Any:
    start = state.starter(model)

    @functools.wraps(model, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return start(*args, **kwargs)

    setattr(compiled, _STATE, (weakref.ref(compiled), state))
    return compiled


class _Unannounced:
    """As a first base, it keeps the others from registering the subclass or wrapping its methods."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _module(model: nn.Module, state: _State) -> Any:
    """The only instance of a subclass. What asks for another, as a slice of a `Sequential` does, gets a plain one."""
    kind = type(model)
    start, start_forward = state.starter(model), state.starter(model.forward)
    again = functools.partial(compile, backend=state.backend, dynamic=state.dynamic)

    @functools.wraps(kind.forward, updated=())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start_forward(*args, **kwargs)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start(*args, **kwargs)

    added: dict[str, Any] = {
        _STATE: state,
        "forward": forward,
        "__call__": __call__,
        "__new__": staticmethod(lambda _, /, *args, **kwargs: kind.__new__(kind)),
        # A parametrization gives the model another class, which has the properties.
        "__getattr__": lambda self, name: getattr(model, name),
        "__setattr__": lambda self, name, value: setattr(model, name, value),
        "__delattr__": lambda self, name: delattr(model, name),
        "__reduce_ex__": lambda self, protocol: (again, (model,)),
        "__copy__": lambda self: again(copy.copy(model)),
        "__deepcopy__": lambda self, memo: again(copy.deepcopy(model, memo)),
    }
    if hasattr(kind, "get_compiled_call"):  # Transformers would put stock `torch.compile` around the backend.
        added["get_compiled_call"] = lambda self, *args, **kwargs: self
    added |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    added["__class__"] = property(lambda self: type(model))
    makes_plain = type("Compiled", (type(kind),), {"__call__": lambda _, /, *args, **kwargs: kind(*args, **kwargs)})
    subclass = makes_plain(kind.__name__, (_Unannounced, kind), added)
    compiled: Any = object.__new__(subclass)
    object.__setattr__(compiled, "__dict__", vars(model))
    return compiled
