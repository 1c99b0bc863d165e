"""`fg.compile`."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from fxgraft.backend import Backend, shared_default
from fxgraft.capture.global_state import many_recompiles
from fxgraft.frontend.dims import Dynamic, NamedDims
from fxgraft.frontend.starter import Options, Start, Starter

Model = TypeVar("Model", bound=Callable[..., Any])

_STATE = "fxgraft_compiled"


def compile(
    model: Model, backend: Backend | None = None, *, dynamic: bool | Dynamic | None = None, reuse_layers: bool = True
) -> Model:
    """`torch.compile`, but a repeated layer is captured once, and a warm start skips capture.

    For a module, the result is the same module seen through a subclass: it shares all attributes with the original,
    and methods that call the module, such as `generate`, run compiled code. The original stays eager.
    `dynamic` is `torch.compile`'s, or names the axes that vary, as in `{"input_ids": {1: fg.Dim("tokens", 1, 512)}}`.
    With `reuse_layers=False`, every layer is traced and lowered.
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
    if not isinstance(reuse_layers, bool):
        raise TypeError(f"reuse_layers must be True or False, not {reuse_layers!r}")
    state = _State(model, backend, dynamic, reuse_layers)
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
    def __init__(self, model: Any, backend: Backend | None, dynamic: bool | Dynamic | None, reuse_layers: bool) -> None:
        self.model = model
        self.again = functools.partial(compile, backend=backend, dynamic=dynamic, reuse_layers=reuse_layers)
        self.starts: list[Start] = []
        function = model.forward if isinstance(model, nn.Module) else model
        self.dims = NamedDims(dynamic, function) if isinstance(dynamic, Mapping) else None
        self.options = Options(backend or shared_default(), None if self.dims else dynamic, self.dims, reuse_layers)  # type: ignore[arg-type]

    def starter(self, target: Any) -> Starter:
        return Starter(target, self.options, self.starts)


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


class _Forward:
    """The compiled object's `forward`: whatever the model's is at the time, compiled."""

    def __init__(self, model: nn.Module, state: _State) -> None:
        self._model, self._state = model, state
        self._latest: tuple[Any, Any] = None, None

    def __get__(self, compiled: Any, owner: type | None = None) -> Any:
        eager = self._model.forward
        if torch.compiler.is_dynamo_compiling():
            return eager
        if eager != self._latest[0]:
            self._latest = eager, _as_method(eager, self._state.starter(eager))
        return self._latest[1] if compiled is None else types.MethodType(self._latest[1], compiled)

    def __set__(self, compiled: Any, value: Any) -> None:
        self._model.forward = value


def _as_method(eager: Any, start: Starter) -> Any:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start(*args, **kwargs)

    if inspect.ismethod(eager):
        return functools.wraps(eager.__func__, updated=())(forward)
    with contextlib.suppress(ValueError):  # A builtin may have no signature.
        own = inspect.Parameter("__compiled", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = inspect.Signature([own, *inspect.signature(eager).parameters.values()])  # type: ignore[attr-defined]
    return forward


def _module(model: nn.Module, state: _State) -> Any:
    """The only instance of a subclass. What asks for another, as a slice of a `Sequential` does, gets a plain one."""
    kind, start, again = type(model), state.starter(model), state.again

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start(*args, **kwargs)

    added: dict[str, Any] = {
        _STATE: state,
        "forward": _Forward(model, state),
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
    # These note down the module that they are called on, or change its class. That must outlive the compiled object.
    for name in [name for name in dir(kind) if re.fullmatch(r"_?register_\w*hook|recompile", name)]:
        added[name] = property(lambda self, name=name: getattr(model, name))  # type: ignore[misc]
    if hasattr(kind, "get_compiled_call"):  # Transformers would put stock `torch.compile` around the backend.
        added["get_compiled_call"] = lambda self, *args, **kwargs: self
    added |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    added["__class__"] = property(lambda self: type(model))
    makes_plain = type("Compiled", (type(kind),), {"__call__": lambda _, /, *args, **kwargs: kind(*args, **kwargs)})
    subclass = makes_plain(kind.__name__, (_Unannounced, kind), added)
    compiled: Any = object.__new__(subclass)
    object.__setattr__(compiled, "__dict__", vars(model))
    return compiled
