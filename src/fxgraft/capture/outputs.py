"""Setting some of a model's outputs to None. Dynamo traces this, so that they are no outputs of the graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from fxgraft.capture.module_calls import module_of

Names = tuple[str | int, ...]
"""Fields or keys, or positions in a sequence."""


def names_of(output: Any) -> list[Any]:
    if hasattr(type(output), "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(output)]
    return list(output) if isinstance(output, dict) else list(getattr(type(output), "_fields", ()))


def has(output: Any, name: str | int) -> bool:
    if isinstance(name, int) and isinstance(output, (tuple, list)):
        return -len(output) <= name < len(output)
    return name in names_of(output)


def without(output: Any, names: Names) -> Any:
    """Return a copy of the output in which those of `names` that it has are None."""
    found = [name for name in names if has(output, name)]
    if not found:
        return output
    if hasattr(type(output), "__dataclass_fields__"):
        changes = {name: None for name in found if isinstance(name, str) and getattr(output, name) is not None}
        return dataclasses.replace(output, **changes) if changes else output
    if isinstance(output, dict):
        output = output.copy()
        for name in found:
            output[name] = None
        return output
    items, fields = list(output), names_of(output)
    for name in found:
        items[name if isinstance(name, int) else fields.index(name)] = None
    return type(output)(*items) if fields else type(output)(items)


def in_training(model: Any, output: Any, names: Names) -> Any:
    """Drop outputs of a module or of its method, if that is in training mode and gradients are on."""
    module = module_of(model)
    is_training = module is not None and module.training and torch.is_grad_enabled()
    return without(output, names) if is_training else output
