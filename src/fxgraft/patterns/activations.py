"""Activations, and the gated units built on them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.pattern import Spelling, example_tensor

X = example_tensor(2, 3, 8)

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715

_ARGUMENTS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: _SCALE * (x + _CUBIC * x.pow(3)),  # GPT-2, T5
    lambda x: x * _SCALE * (1 + _CUBIC * x * x),  # Bloom, and transformers' "gelu_fast"
    lambda x: _SCALE * (x + _CUBIC * x * x * x),
    lambda x: _SCALE * (x + _CUBIC * (x * x * x)),
    lambda x: x * _SCALE * (1 + _CUBIC * x.pow(2)),
)
_HALVINGS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    lambda x, gate: 0.5 * x * gate,
    lambda x, gate: x * (0.5 * gate),
    lambda x, gate: x * gate * 0.5,
    lambda x, gate: x / 2 * gate,
)


def _spelled(argument: Callable[[Tensor], Tensor], halve: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: halve(x, 1 + torch.tanh(argument(x)))


def gelu_fused(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda gate, up: activation(gate) * up


_GELUS = [_spelled(argument, halve) for argument in _ARGUMENTS for halve in _HALVINGS]

gelu_tanh = LibraryPattern("gelu_tanh", [*_GELUS, Spelling(gelu_fused, fused=True)], (X,), [("aten::tanh",)])
gelu_tanh.document("is the tanh form of GELU. The erf form is another function.")

geglu = LibraryPattern("geglu", [*map(_gated, [gelu_fused, *_GELUS])], (X, X), [("aten::tanh",), ("aten::gelu",)])
geglu.document("is `gelu_tanh(gate) * up`, as in Gemma and T5.")

swiglu = LibraryPattern(
    "swiglu",
    [
        _gated(F.silu),
        _gated(lambda x: x * torch.sigmoid(x)),
        _gated(lambda x: x / (1 + torch.exp(-x))),
        lambda gate, up: up * gate * torch.sigmoid(gate),
        lambda gate, up: up * torch.sigmoid(gate) * gate,
    ],
    (X, X),
)
swiglu.document("is `silu(gate) * up`.")
