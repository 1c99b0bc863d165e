"""How far what a peer returns is from eager's result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxgraft.cli.models import LoadedModel
from fxgraft.graph.values import tensors_in
from fxgraft.testing.values.nested import flatten


def tensors_of(result: Any) -> list[Tensor]:
    """Return the tensors in what a model has returned, in order."""
    return [value for value in flatten(result, "output", any_object=True).values() if isinstance(value, Tensor)]


def narrowest_float(loaded: LoadedModel) -> torch.dtype:
    """Return the least precise dtype among the weights and the inputs."""
    weights = loaded.model.parameters() if isinstance(loaded.model, nn.Module) else ()
    tensors = (*weights, *tensors_in((loaded.args, loaded.kwargs)))
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def tolerance_for(loaded: LoadedModel) -> float:
    """Return the `error` up to which a result is right. It allows for a deep model's rounding, and for TF32."""
    return 0.1 if narrowest_float(loaded).itemsize < 4 else 3e-3


def error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the worst tensor's root mean square error, as a share of its own root mean square."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return math.inf
    return max(map(_error, actual, expected), default=0.0)


def generation_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the `error` of the logits of each step, up to the first at which rounding picks another token."""
    for step, (got, want) in enumerate(zip(actual, expected, strict=False), 1):
        if not torch.equal(got.argmax(-1).cpu(), want.argmax(-1).cpu()):
            return error(actual[:step], expected[:step])
    return error(actual, expected)


def _error(actual: Tensor, expected: Tensor) -> float:
    got, want = (tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in (actual, expected))
    is_same = (got == want) | (got.isnan() & want.isnan())
    difference = torch.where(is_same, 0, got - want).norm()
    return (difference / want[want.isfinite()].norm()).nan_to_num(math.inf, math.inf).item() if difference else 0.0
