"""Folding a recipe's steps into the one scale and one added mask that an attention kernel takes.

A fill replaces a score and a mask is added to it. The two agree only while the score is finite and small beside the
mask, and only the values can tell that. So each call of a recipe that selects is checked: the kernel's result stands
where the scores are small enough, and the model's own ops run where they are not.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxgraft._torch import fakes
from fxgraft.graph.values import widened
from fxgraft.lower.attention import repeat_heads
from fxgraft.ops import op
from fxgraft.patterns.steps import FLOORS, SCALINGS, SUMS, TENSOR_SCALINGS, AttentionStep, Recipe

_UNDERFLOW = 750.0
"""A score this far below the highest of its row has a weight of exactly 0, even in float64."""


def score_bound(query: Tensor, key: Tensor, scale: Any) -> Tensor:
    """Bound the size of each query's scores, as `[..., positions, 1]`. The bound is finite only if they all are."""
    largest_key = repeat_heads(widened(key).abs().amax((-2, -1), keepdim=True), query)
    return widened(query).abs().sum(-1, keepdim=True) * largest_key * abs(scale)


def is_coarse(mask: Tensor) -> Tensor:
    """Tell where a mask is so low that ordinary scores are lost when they are added to it in its own dtype."""
    return mask <= -32 / torch.finfo(mask.dtype).eps


def is_lost_beside(mask: float, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
    """Tell, as a tensor of one bool, whether a key that gets this mask is sure to add nothing to any result."""
    unscaled = score_bound(query, key, 1.0).amax()
    bound = unscaled * abs(scale)
    is_finite = (torch.maximum(unscaled, bound) < torch.finfo(query.dtype).max) & (value.abs().amax() < math.inf)
    return is_finite & (2 * bound + _UNDERFLOW < -mask)


class Triangles(NamedTuple):
    """This stands for a mask that has one number where `key <= query`, and another elsewhere."""

    below: Any
    above: Any
    dtype: str
    has_dimensions: bool

    def dense(self, queries: int, keys: int, device: Any) -> Tensor:
        below, above = (torch.full((), number, dtype=getattr(torch, self.dtype), device=device) for number in self[:2])
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
        return torch.where(seen, below, above) if self.has_dimensions else below


@dataclass
class Folded:
    """This holds the arguments of `attention` at one site, and which of the scores the model overwrites."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    """What the steps make of scores that are all 0."""
    scale: Any = 1.0
    overwritten: Tensor | None = None
    floor: Any = -math.inf

    @staticmethod
    def of(recipe: Recipe, query: Tensor, key: Tensor, value: Tensor, *operands: Any) -> Folded:
        dtype = _kernel_dtype(recipe, value)
        key = key.mT if recipe.key_turns == "outside" else key
        folded, remaining = Folded(query.to(dtype), key.to(dtype), value.to(dtype)), iter(operands)
        for step in recipe.steps:
            folded.add(step, *step.take_operands(remaining))
        return folded

    def arguments(self) -> tuple[Any, ...]:
        """Give the pattern's arguments. A row that attends to overwritten scores gets a query of zeros."""
        query = self.query
        if self.overwritten is not None:
            top_kept, top_overwritten = self._row_maxima()
            query = torch.where(top_overwritten >= top_kept, 0, query)
        return query, self.key, self.value, self.mask, self.scale

    def is_exact(self) -> Tensor:
        """Tell, as a tensor of one bool, whether `arguments` mean what the model computes for these values."""
        unscaled = score_bound(self.query, self.key, 1.0)
        bound = unscaled * abs(self.scale)
        exact = torch.maximum(unscaled, bound) < torch.finfo(self.query.dtype).max
        if self.mask is not None and self.overwritten is not None:
            top_kept, top_overwritten = self._row_maxima()
            top, covered = torch.maximum(top_kept, top_overwritten), top_overwritten >= top_kept
            # Either one kind of score has no weight at all, or the kept ones are lost in rounding as the others are.
            apart = (top_kept - top_overwritten).abs() > 2 * bound + _UNDERFLOW
            lost = bound < top.abs() * (torch.finfo(self.mask.dtype).eps / 8)
            kept_as_they_are = apart & (lost | is_coarse(top.to(self.mask.dtype)).logical_not())
            exact = exact & torch.where(covered, apart | lost, kept_as_they_are)
        return exact.all()

    def _row_maxima(self) -> tuple[Tensor, Tensor]:
        """Give each row's highest mask among the scores that are kept, and among those that are overwritten."""
        assert self.mask is not None and self.overwritten is not None
        mask = widened(self.mask)
        kept = torch.where(self.overwritten, -math.inf, mask).amax(-1, keepdim=True)
        overwritten = torch.where(self.overwritten, mask, -math.inf).amax(-1, keepdim=True)
        return kept, overwritten.clamp_min(self.floor)

    def add(self, step: AttentionStep, *operands: Any) -> None:
        operand, mask = operands[-1], self.mask
        if step.name in SCALINGS:
            self.scale = self.scale * operand if step.name == "times" else self.scale / operand
        elif step.name in TENSOR_SCALINGS:
            self.query = self.query * operand if step.name == "times a tensor" else self.query / operand
        if mask is None and step.name in SUMS:
            term = operand.to(step.dtypes[0])
            self.mask = step.rounded(term if step.name == "plus" else -term)
        elif mask is not None or step.is_fill or step.name in FLOORS:
            if mask is None:
                mask = torch.zeros((1, 1), dtype=step.dtypes[0], device=self.query.device)
            if step.is_fill:
                flags = operands[0].to(torch.bool)
                self._overwrite(flags.logical_not() if step.name.startswith("kept") else flags)
                mask = torch.broadcast_tensors(mask, flags)[0]
            elif step.name in FLOORS:
                self._overwrite(mask <= operand)
                self.floor = operand
            self.mask = step.run(mask, *operands)

    def _overwrite(self, flags: Tensor) -> None:
        self.overwritten = flags if self.overwritten is None else self.overwritten | flags


def _kernel_dtype(recipe: Recipe, value: Tensor) -> torch.dtype:
    """Choose one dtype for query, key and value, no narrower than that of either of the model's products."""
    dtype = torch.promote_types(recipe.product.dtypes[0], value.dtype)
    # Such a scale has to go into the query, which it could take out of float16's range.
    if dtype == torch.float16 and any(step.name in TENSOR_SCALINGS for step in recipe.steps):
        return torch.float32
    return dtype


def as_the_model_computes(recipe: Recipe, result: Tensor, args: Sequence[Any]) -> Tensor:
    """Turn a kernel's result for the folded arguments into the result of `recipe.run(*args)`."""
    folded, value = Folded.of(recipe, *args), args[2]
    if folded.value.dtype != value.dtype:
        result = result.to(value.dtype)
    if not recipe.selects:
        return result
    exact = folded.is_exact()
    if recipe.softmax.name != "softmax" and folded.mask is not None:
        result = zero_masked_rows(result, folded.mask)
        exact = exact & (value.abs().amax() < math.inf)  # Weights of 0 do not hide a NaN among the values.
    return recomputed_unless(exact, result, recipe, args)


def recomputed_unless(exact: Tensor, result: Tensor, recipe: Recipe, args: Sequence[Any]) -> Tensor:
    """Give `result` if it is `exact`, and else `recipe.run(*args)`, for which `Triangles` are made into masks."""
    args = [
        torch.scalar_tensor(arg, dtype=torch.float64) if isinstance(arg, fakes.SYMBOLIC) else arg  # type: ignore[arg-type]
        for arg in args
    ]
    numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return exact_or_recomputed(result, exact, tensors, json.dumps(numbers), recipe.to_json())


def zero_masked_rows(result: Tensor, mask: Tensor) -> Tensor:
    """Give 0 for each row that is masked wholly with `-inf`, as torch's fused attention does."""
    return torch.where(mask.amax(-1, keepdim=True) == -math.inf, 0, result)


@op("fxgraft::exact_or_recomputed", fake=lambda result, exact, tensors, numbers, recipe: torch.empty_like(result))
def exact_or_recomputed(result: Tensor, exact: Tensor, tensors: list[Tensor], numbers: str, recipe: str) -> Tensor:
    """Return a copy of `result` if it is `exact`, and otherwise run the model's own attention ops.

    `numbers` lists the recipe's arguments as JSON, with a null for each of the `tensors` and a list for `Triangles`.
    """
    recording = result.is_cuda and torch.cuda.is_current_stream_capturing()  # A CUDA graph cannot branch.
    if not recording and exact.item():
        return result.clone()
    remaining = iter(tensors)
    query, key, value, *operands = (next(remaining) if number is None else number for number in json.loads(numbers))
    size = query.shape[-2], value.shape[-2], query.device
    operands = [Triangles(*operand).dense(*size) if isinstance(operand, list) else operand for operand in operands]
    parsed = Recipe.from_json(recipe)
    value = value.to(torch.promote_types(value.dtype, parsed.softmax.dtypes[0]))
    spelled = parsed.run(query, key, value, *operands).reshape(result.shape)
    return torch.empty_like(result).copy_(torch.where(exact, result, spelled))
