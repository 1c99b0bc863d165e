"""Causal attention: query `i` attends to the keys up to `i`, as under torch's `is_causal`, and there is no other mask.

A site is one of `attention`'s at which each mask is proved to be two triangles. A kernel never looks at the scores of
later keys, but most models add a mask to them or set them to a finite number. The two agree only while the scores are
small beside the mask. So each such call is checked, and the model's own ops run where the check fails.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import fakes
from fxgraft.graph.values import dtype_name, widened
from fxgraft.lower.attention import repeat_heads
from fxgraft.patterns.dot_product import KEY, QUERY, Attention, AttentionSpelling, unfolded
from fxgraft.patterns.folding import Folded, Triangles, is_lost_beside, recomputed_unless
from fxgraft.patterns.masks import NotKnown, triangles
from fxgraft.patterns.steps import SCALINGS, TENSOR_SCALINGS, AttentionStep, Recipe
from fxgraft.rewrite.pattern import NoSite, Spelling
from fxgraft.rewrite.terms import Ref

_MILDEST_MASK = -9984.0
"""-1e4, as bfloat16 has it."""


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    scores = (widened(query) @ widened(repeat_heads(key, query)).mT * scale).to(query.dtype)
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return widened(scores.masked_fill(later, -math.inf)).softmax(-1).to(value.dtype) @ repeat_heads(value, query)


class _CausalAttention(Attention):
    def at_site(self, spelling: Spelling, args: Sequence[Any]) -> Spelling:
        assert isinstance(spelling, AttentionSpelling)
        query, _, value, *operands = args
        if spelling.is_causal and not any(isinstance(operand, Ref) for operand in operands):
            return _without_mask(spelling, (), None)
        try:
            return _without_mask(spelling, *_masks(spelling, operands, query.shape[-2], value.shape[-2]))
        except NotKnown as error:
            raise NoSite(f"it is not known to be causal: its mask {error}") from None


def _masks(
    spelling: AttentionSpelling, operands: Sequence[Any], queries: fakes.Size, keys: fakes.Size
) -> tuple[tuple[Triangles | None, ...], float | None]:
    """Return what each operand holds if it is a mask, and the number that hides later keys, or raise `NotKnown`.

    That number is None where the model puts `-inf` in the place of their scores, so that no call needs a check.
    """

    def proved(operand: Any) -> Triangles | None:
        if isinstance(operand, fakes.SYMBOLIC):
            raise NotKnown("is changed by a number that depends on a dynamic size")
        if not isinstance(operand, Ref) or operand.node is None:
            return None
        return Triangles(*triangles(operand.node, queries, keys), dtype_name(operand.dtype), bool(operand.shape))

    if (recipe := spelling.recipe) is None:
        if spelling.is_causal or not operands or not isinstance(operands[0], Ref):
            raise NotKnown("comes on top of `is_causal`" if spelling.is_causal else "is missing")
        below, above, dtype, _ = proved(operands[0])  # type: ignore[misc]
        if dtype == "bool":
            below, above = (0.0 if is_seen else -math.inf for is_seen in (below, above))
        return (), _hiding(below, above)

    masks: list[Triangles | None] = []
    with fakes.untraced():  # One query and two keys show all that the steps make of such masks.
        folded, remaining = Folded(*[torch.ones(1, 1, device="cpu")] * 3), iter(operands)
    for step in recipe.steps:
        given = step.take_operands(remaining)
        if folded.mask is None and step.name in (*SCALINGS, *TENSOR_SCALINGS):
            masks.append(None)
            continue
        masks += (own := list(map(proved, given)))
        with fakes.untraced():
            folded.add(step, *(mask.dense(1, 2, "cpu") if mask else old for mask, old in zip(own, given, strict=True)))
    if folded.mask is None:
        raise NotKnown("is missing")
    with fakes.untraced():
        hidden = _hiding(*folded.mask.expand(1, 2)[0].tolist())
        drops_earlier, _ = [False, False] if folded.overwritten is None else folded.overwritten.expand(1, 2)[0].tolist()
    if drops_earlier:
        raise NotKnown("hides earlier keys")
    only_fills = recipe.softmax.name == "softmax" and recipe.scores[-1].is_fill and folded.overwritten is not None
    is_exact = only_fills and hidden == -math.inf and sum(step.name not in SCALINGS for step in recipe.scores) == 1
    return tuple(masks), None if is_exact else hidden


def _hiding(below: float, above: float) -> float:
    if below != 0 or not above <= _MILDEST_MASK:
        raise NotKnown(f"adds {below:g} to the scores of earlier keys and {above:g} to later ones, not 0 and -inf")
    return above


@functools.cache
def _without_mask(spelling: AttentionSpelling, masks: Sequence[Triangles | None], hidden: float | None) -> Spelling:
    """Return the spelling with the pattern's arguments. Neither they nor its check read the model's masks."""

    def arguments(*args: Any) -> tuple[Any, ...]:
        if spelling.recipe is None:
            query, key, value, _, scale = spelling.arguments(*args)  # type: ignore[misc]
        else:
            folded = Folded.of(spelling.recipe, *unfolded(*args))
            query, key, value, scale = folded.query, folded.key, folded.value, folded.scale
        if isinstance(scale, torch.SymFloat):  # An op's `float` cannot depend on a dynamic size.
            return query * scale, key, value, 1.0
        return query, key, value, scale

    def finish(result: Tensor, *args: Any) -> Tensor:
        query, key, value, scale = arguments(*args)
        result = result.to(args[2].dtype) if value.dtype != args[2].dtype else result
        if hidden is None:
            return result
        if (recipe := spelling.recipe) is None:
            wide = widened(query).dtype
            recipe, given = (
                _torch_recipe(wide),
                [query, key, value, scale, Triangles(0, hidden, dtype_name(wide), True)],
            )
        else:
            given = [mask or arg for mask, arg in zip((None, None, None, *masks), unfolded(*args), strict=True)]
        return recomputed_unless(is_lost_beside(hidden, query, key, value, scale), result, recipe, given)

    return dataclasses.replace(spelling, arguments=arguments, finish=finish)


def _torch_recipe(dtype: torch.dtype) -> Recipe:
    """Return the steps of `scaled_dot_product_attention` with a mask."""
    product, times, plus, softmax = (
        AttentionStep(name, (dtype,)) for name in ("product", "times", "plus", "safe softmax")
    )
    return Recipe((), (), product, (times, plus), softmax, "after its scale", grouped=True)


causal_attention = _CausalAttention("causal_attention", [_causal_attention], (QUERY, KEY, KEY, 0.25))
causal_attention.document("is `attention` in which query `i` sees the keys up to `i`, as under `is_causal`.")
