"""The steps by which a model gets from queries and keys to attention weights, and running them as the model does."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxgraft._torch.sdpa import SAFE_SOFTMAX
from fxgraft.graph.values import dtype_name
from fxgraft.lower.attention import repeat_heads

SCALINGS = ("times", "over")
"""By a number. The same name with " a tensor" is the step that takes a tensor of no dimensions in its place."""
TENSOR_SCALINGS = ("times a tensor", "over a tensor")
SUMS = ("plus", "minus")
FILLS = ("filled with", "kept or", "dropped for")
TENSOR_FILLS = ("filled with a tensor", "kept or a tensor", "dropped for a tensor")
FLOORS = ("floored", "clamped", "clamped from below")


def _decomposed_safe_softmax(scores: Tensor) -> Tensor:
    """Compute `_safe_softmax` with the ops that `run_decompositions` gives it."""
    weights = scores.softmax(-1)
    sees_a_key = (scores == -torch.inf).logical_not().any(-1, keepdim=True)
    return torch.where(sees_a_key.logical_not(), torch.full_like(weights, 0), weights)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "times": operator.mul,
    "over": operator.truediv,
    "plus": operator.add,
    "minus": operator.sub,
    "shifted": operator.add,
    "filled with": Tensor.masked_fill,
    "kept or": lambda scores, flags, fill: torch.where(flags, scores, fill),
    "dropped for": lambda scores, flags, fill: torch.where(flags, fill, scores),
    "floored": lambda x, floor: torch.maximum(x, torch.full((), floor, dtype=x.dtype, device=x.device)),
    "clamped": lambda scores, floor: scores.clamp(min=floor),
    "clamped from below": Tensor.clamp_min,
    "product": lambda query, key: query @ key.to(query.dtype),
    "softmax": lambda scores: scores.softmax(-1),
    "safe softmax": lambda scores: SAFE_SOFTMAX(scores, -1),
    "decomposed safe softmax": _decomposed_safe_softmax,
}


class AttentionStep(NamedTuple):
    """A step is one op on the way from queries and keys to attention weights."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    """The dtype that the op computes in, and then each that its result is rounded to."""

    @property
    def is_fill(self) -> bool:
        return self.name in (*FILLS, *TENSOR_FILLS)

    def take_operands(self, operands: Iterator[Any]) -> list[Any]:
        """Take this step's operands off the front of a recipe's: a fill has flags and a value, any other step one."""
        return [next(operands) for _ in range(1 + self.is_fill)]

    def run(self, x: Tensor, *operands: Any) -> Tensor:
        return self.rounded(_FUNCTIONS[self.name.removesuffix(" a tensor")](x.to(self.dtypes[0]), *operands))

    def rounded(self, x: Tensor) -> Tensor:
        for dtype in self.dtypes:
            x = x.to(dtype)
        return x


class Recipe(NamedTuple):
    """A recipe says how one place in a model spells attention."""

    query: tuple[AttentionStep, ...]
    key: tuple[AttentionStep, ...]
    product: AttentionStep
    scores: tuple[AttentionStep, ...]
    softmax: AttentionStep
    key_turns: str
    """Where the key is transposed. "outside" is for a model with no plain transpose, as with an `einsum`."""
    grouped: bool

    @property
    def steps(self) -> tuple[AttentionStep, ...]:
        """Return the steps that take operands, in the order of those."""
        return (*self.query, *self.key, *self.scores)

    @property
    def selects(self) -> bool:
        """Return whether some step drops a value for another, which no added mask does for every input."""
        return self.softmax.name != "softmax" or any(step.is_fill or step.name in FLOORS for step in self.scores)

    def run(self, query: Tensor, key: Tensor, value: Tensor, *operands: Any) -> Tensor:
        """Compute attention with the model's own ops, in the model's own dtypes."""
        remaining = iter(operands)
        if self.grouped:
            key, value = repeat_heads(key, query), repeat_heads(value, query)
        query = _run_all(self.query, query, remaining)
        key = _run_all(self.key, key.mT if self.key_turns == "before its scale" else key, remaining)
        product = self.product.run(query, key.mT if self.key_turns == "after its scale" else key)
        return self.softmax.run(_run_all(self.scores, product, remaining)).to(value.dtype) @ value

    def to_json(self) -> str:
        return json.dumps(self, default=dtype_name)

    @staticmethod
    def from_json(text: str) -> Recipe:
        def step(entry: Any) -> AttentionStep:
            return AttentionStep(entry[0], tuple(getattr(torch, name) for name in entry[1]))

        query, key, product, scores, softmax, key_turns, grouped = json.loads(text)
        query, key, scores = (tuple(map(step, entries)) for entries in (query, key, scores))
        return Recipe(query, key, step(product), scores, step(softmax), key_turns, grouped)


def _run_all(steps: Sequence[AttentionStep], x: Tensor, operands: Iterator[Any]) -> Tensor:
    for step in steps:
        x = step.run(x, *step.take_operands(operands))
    return x
