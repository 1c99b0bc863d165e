"""`fg.compile`."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from fxgraft.backend import Backend, shared_default
from fxgraft.capture.global_state import many_recompiles
from fxgraft.frontend.captures import Options
from fxgraft.frontend.compiled_module import STARTER, compiled_module
from fxgraft.frontend.dims import Dynamic, NamedDims
from fxgraft.frontend.start import Start
from fxgraft.frontend.starter import Starter

Model = TypeVar("Model", bound=Callable[..., Any])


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
    if (known := _starter_of(model)) is not None:
        model = known.model
    if not isinstance(reuse_layers, bool):
        raise TypeError(f"reuse_layers must be True or False, not {reuse_layers!r}")
    function = model.forward if isinstance(model, nn.Module) else model
    flag, dims = (None, NamedDims(dynamic, function)) if isinstance(dynamic, Mapping) else (dynamic, None)
    starter = Starter(model, Options(backend or shared_default(), flag, dims, reuse_layers), [])
    if not isinstance(model, nn.Module):
        return _compiled_function(starter)
    again = functools.partial(compile, backend=backend, dynamic=dynamic, reuse_layers=reuse_layers)
    return compiled_module(starter, again)


def starts(compiled: Any) -> list[Start]:
    """How each version of what `fg.compile` returned came to run: warm or not and why, and which layers were reused."""
    return list(_required_starter(compiled, "starts").starts)


def warm_up(compiled: Any, run: Callable[..., object]) -> list[Start]:
    """Calls `run` with a size for each named dimension, as keywords, across their ranges. Gives the new starts."""
    starter = _required_starter(compiled, "warm_up")
    if (dims := starter.options.dims) is None:
        raise ValueError("fg.warm_up needs dimensions named in fg.compile(..., dynamic={...})")
    earlier = len(starter.starts)
    with many_recompiles():
        for sizes in dims.samples():
            run(**sizes)
    if dims.unseen:
        raise ValueError(f"dynamic names {', '.join(sorted(dims.unseen))}, but no call had a tensor there")
    return starter.starts[earlier:]


def _required_starter(compiled: Any, user: str) -> Starter:
    starter = _starter_of(compiled)
    if starter is None:
        raise TypeError(f"fg.{user} takes what fg.compile returned, not a {type(compiled).__name__}")
    return starter


def _starter_of(compiled: Any) -> Starter | None:
    if isinstance(compiled, types.FunctionType):
        owner, starter = vars(compiled).get(STARTER, (lambda: None, None))
        return starter if owner() is compiled else None  # `functools.wraps` copies the entry to other functions.
    return vars(type(compiled)).get(STARTER)


def _compiled_function(starter: Starter) -> Any:
    @functools.wraps(starter.model, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return starter(*args, **kwargs)

    setattr(compiled, STARTER, (weakref.ref(compiled), starter))
    return compiled
