"""`fg.compile`."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from fxgraft.backend import Backend, shared_default
from fxgraft.capture.global_state import many_recompiles
from fxgraft.capture.module_calls import module_of
from fxgraft.frontend.background import Jobs
from fxgraft.frontend.compiled_module import compiled_module
from fxgraft.frontend.dims import Dynamic, NamedDims
from fxgraft.frontend.dropped import Dropped
from fxgraft.frontend.options import Options
from fxgraft.frontend.start import Start
from fxgraft.frontend.starter import STARTER, Starter

Model = TypeVar("Model", bound=Callable[..., Any])


def compile(
    model: Model,
    backend: Backend | None = None,
    *,
    dynamic: bool | Dynamic | None = None,
    reuse_layers: bool = True,
    drop_in_training: Iterable[str | int] = (),
    background: bool = False,
) -> Model:
    """Compile a model as `torch.compile` does, but capture a repeated layer once, and skip capture at a warm start.

    For a module, the result is the same module seen through a subclass: it shares all attributes with the original,
    and methods that call the module, such as `generate`, run compiled code. The original stays eager.

    Args:
        model: A module or a function.
        backend: An `fg.Backend`, or None for the default one.
        dynamic: As for `torch.compile`, or the axes that vary, as in `{"input_ids": {1: fg.Dim("tokens", 1, 512)}}`.
        reuse_layers: With False, every layer is traced and lowered.
        drop_in_training: Outputs, by name or position, that are None in training mode with gradients on.
        background: With True, a call that has no code yet runs eagerly at once, while another process compiles it.

    Example:
        >>> fast = fg.compile(torch.nn.Linear(4, 4), fg.Backend(compiler="eager"))
        >>> y = fast(torch.randn(2, 4))
    """
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"fg.compile takes an fg.Backend, or None for the default one, not {backend!r}")
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"fg.compile takes a module or a function, not {model!r}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("fg.compile cannot look into a TorchScript module: give it the module that this was made from")
    if not isinstance(dynamic, (bool, Mapping, type(None))):
        raise TypeError(f"dynamic must be True, False, None or a dict from argument names to axes, not {dynamic!r}")
    if (known := starter_of(model)) is not None:
        model = known.model
    switches: dict[str, Any] = {"reuse_layers": reuse_layers, "background": background}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    function = model.forward if isinstance(model, nn.Module) else model
    flag, dims = (None, NamedDims(dynamic, function)) if isinstance(dynamic, Mapping) else (dynamic, None)
    dropped = Dropped.of(drop_in_training, model)
    used, jobs = backend or shared_default(), Jobs() if background else None
    if jobs is not None and used.cache is False:
        used = used.replace(cache=jobs.folder.name)
    starter = Starter(model, Options(used, flag, dims, reuse_layers, jobs, dropped=dropped), [])
    if not isinstance(model, nn.Module):
        return _compiled_function(starter)
    names = dropped.names if dropped else ()
    again = functools.partial(compile, backend=backend, dynamic=dynamic, drop_in_training=names, **switches)
    return compiled_module(starter, again)


def starts(compiled: Any) -> list[Start]:
    """Return a `Start` for each version of `compiled`, a result of `fg.compile`, that has run.

    Example:
        >>> fast = fg.compile(torch.nn.Tanh(), fg.Backend(compiler="eager", cache=False))
        >>> y = fast(torch.randn(4))
        >>> print(*fg.starts(fast))
        captured. Not stored, because the cache is off
    """
    return list(_required_starter(compiled, "starts").starts)


def wait(compiled: Any) -> None:
    """Return when no compile of `compiled`, a result of `fg.compile`, is under way. Raise what one has raised, once.

    Example:
        >>> fast = fg.compile(lambda x: x.sin(), fg.Backend(compiler="eager"), background=True)
        >>> y = fast(torch.randn(4))  # Runs eagerly.
        >>> fg.wait(fast)
        >>> y = fast(torch.randn(4))  # Runs compiled code.
    """
    if (jobs := _required_starter(compiled, "wait").options.jobs) is not None:
        jobs.wait()


def warm_up(compiled: Any, run: Callable[..., object]) -> list[Start]:
    """Compile all that the ranges of the named dimensions need, and return the new starts.

    Args:
        compiled: What `fg.compile(..., dynamic={...})` returned.
        run: Calls `compiled`. It is given a size for each `Dim`, as keywords.

    Example:
        >>> fast = fg.compile(lambda x: x.sin(), dynamic={"x": {0: fg.Dim("rows", 1, 64)}})
        >>> starts = fg.warm_up(fast, lambda rows: fast(torch.randn(rows)))
    """
    starter = _required_starter(compiled, "warm_up")
    if (dims := starter.options.dims) is None:
        raise ValueError("fg.warm_up needs dimensions named in fg.compile(..., dynamic={...})")
    earlier = len(starter.starts)
    with many_recompiles():
        for sizes in dims.samples():
            run(**sizes)
            wait(compiled)
    if dims.unseen:
        raise ValueError(f"dynamic names {', '.join(sorted(dims.unseen))}, but no call had a tensor there")
    return starter.starts[earlier:]


def release_weights(compiled: Any) -> int:
    """Free the weights that only prepared values stand for, and return how many bytes that is.

    Call the model first. A weight stays if any of its graphs so far reads it itself, or another tensor holds its
    memory. From then on only `compiled` can run: eager use of a freed weight raises, as does saving or changing it.

    Args:
        compiled: What `fg.compile` returned for a module, or for one of its methods.

    Example:
        >>> fast = fg.compile(torch.nn.Linear(64, 64), fg.Backend(fg.int8_rules()))
        >>> with torch.no_grad():
        ...     y = fast(torch.randn(2, 64))
        >>> freed = fg.release_weights(fast)
    """
    starter = _required_starter(compiled, "release_weights")
    if (model := module_of(starter.model)) is None:
        raise TypeError("fg.release_weights takes a compiled module, since a function does not tell its weights")
    if not starter.starts:
        raise ValueError("Call the compiled model before fg.release_weights, as that is when weights are prepared")
    if breaks := [found for start in starter.starts for found in start.graph_breaks]:
        raise ValueError(
            f"fg.release_weights needs a model that is captured whole, but there is a graph break at {breaks[0].where}"
            ", and code outside the graphs could read a freed weight"
        )
    return starter.options.released.release(model)


def _required_starter(compiled: Any, user: str) -> Starter:
    starter = starter_of(compiled)
    if starter is None:
        raise TypeError(f"fg.{user} takes what fg.compile returned, not a {type(compiled).__name__}")
    return starter


def starter_of(compiled: Any) -> Starter | None:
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
