"""A module as a plain function of its inputs and weights, for `Pattern.of_module`."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.lower.tracing import DEFAULT, trace


def as_function(module: nn.Module, inputs: Sequence[Any]) -> tuple[Callable[..., Any], list[str], tuple[Any, ...]]:
    """Return the function, its parameters and its example. It keeps a copy of the module as it is now, less weights."""
    weights: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    empty = {id(weight): torch.empty(0) for weight in weights.values()}
    hollow, count = copy.deepcopy(module, empty), len(inputs)

    def reading(paths: Sequence[str]) -> Callable[..., Any]:
        return lambda *args: torch.func.functional_call(hollow, dict(zip(paths, args[count:])), args[:count])  # noqa: B905

    mode = fakes.new_mode()
    try:
        args = [fakes.fresh(arg, mode) for arg in (*inputs, *weights.values())]
        traced = trace(reading(list(weights)), args, mode, DEFAULT)
    except Exception as error:
        raise ValueError(f"The {type(module).__name__} cannot be traced on its example: {headline(error)}") from error
    read = {at for at, node in zip(traced.inputs, traced.placeholders, strict=True) if node.users}
    paths = [path for at, path in enumerate(weights, count) if at in read]
    names = _input_names(module, count)
    for path in paths:
        name = re.sub(r"\W|^(?=\d)", "_", path)
        names.append(name + "_" * (name in names))
    return reading(paths), names, (*inputs, *(weights[path].detach() for path in paths))


def _input_names(module: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*named, *(f"input_{at}" for at in range(len(named), count))][:count]
