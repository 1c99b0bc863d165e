"""`fg.compile`."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fxgraft.backend import Backend, shared_default
from fxgraft.runtime.starter import Start, Starter

Model = TypeVar("Model", bound=Callable[..., Any])

_STATE = "fxgraft_compiled"


def compile(model: Model, backend: Backend | None = None, *, dynamic: bool | None = None) -> Model:
    """`torch.compile`, but a repeated layer is captured once, and a warm start skips capture.

    For a module, the result is the same module seen through a subclass: it shares all attributes with the original,
    and methods that call the module, such as `generate`, run compiled code. The original stays eager.
    """
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"fg.compile takes an fg.Backend, or None for the default one, not {backend!r}")
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"fg.compile takes a module or a function, not {model!r}")
    if (known := _state_of(model)) is not None:
        model = known.model
    state = _State(model, backend, dynamic)
    return _module(model, state) if isinstance(model, nn.Module) else _function(model, state)


def starts(compiled: Any) -> list[Start]:
    """How each version of what `fg.compile` returned came to run: warm or not and why, and which layers were reused."""
    state = _state_of(compiled)
    if state is None:
        raise TypeError("fg.starts takes what fg.compile returned")
    return list(state.starts)


class _State:
    def __init__(self, model: Any, backend: Backend | None, dynamic: bool | None) -> None:
        self.model, self.backend, self.dynamic = model, backend, dynamic
        self.starts: list[Start] = []

    def starter(self, target: Any) -> Starter:
        return Starter(target, self.backend or shared_default(), self.dynamic, self.starts)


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


def _module(model: nn.Module, state: _State) -> Any:
    kind = type(model)
    start, start_forward = state.starter(model), state.starter(model.forward)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start(*args, **kwargs)

    @functools.wraps(kind.forward, updated=())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start_forward(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return functools.partial(compile, dynamic=state.dynamic), (model, state.backend)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return compile(copy.deepcopy(model, memo), state.backend, dynamic=state.dynamic)

    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    subclass = types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))
    added = {each.__name__: each for each in (__call__, __reduce_ex__, __deepcopy__)}
    for name, member in {**added, "forward": forward, _STATE: state}.items():
        setattr(subclass, name, member)  # Only now, as a base's `__init_subclass__` may wrap what it finds.
    compiled: Any = object.__new__(subclass)
    object.__setattr__(compiled, "__dict__", vars(model))
    return compiled
