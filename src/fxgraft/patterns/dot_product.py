"""Attention: `softmax(query @ key.T * scale + mask) @ value`.

`query`, `key` and `value` are `[..., heads, positions, size]`, and `key` and `value` may have fewer heads, each of
which serves a run of the query's. `mask` is added to the scores, or is None. A row that is masked wholly with `-inf`
gives NaN.

Models scale and mask in too many orders to list. So the steps before each softmax are read off the graph as a recipe,
and the spelling for that recipe is then matched like any other.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import layout
from fxgraft.graph.values import sizes
from fxgraft.lower.attention import repeat_heads
from fxgraft.patterns.library import LibraryPattern
from fxgraft.patterns.recipes import FLOORS, Recipe, obstacle, recipes
from fxgraft.rewrite.forms import MATMUL, kinds_of
from fxgraft.rewrite.pattern import Spelling, example_tensor
from fxgraft.rewrite.scene import Scene
from fxgraft.rewrite.search import readers
from fxgraft.rewrite.terms import Ref

QUERY, KEY, GROUPED_KEY = example_tensor(2, 4, 3, 8), example_tensor(2, 4, 5, 8), example_tensor(2, 2, 5, 8)
TURNED_KEY = example_tensor(2, 4, 8, 5)
MASK, FLAGS = example_tensor(2, 1, 3, 5), example_tensor(2, 1, 3, 5, dtype=torch.bool)

_STEP_EXAMPLES: dict[str, tuple[Any, ...]] = {
    "times": (0.25,),
    "over": (4.0,),
    "stretched": (example_tensor(),),
    "shrunk": (example_tensor(),),
    "plus": (MASK,),
    "minus": (MASK,),
    "filled": (FLAGS, -math.inf),
    "kept": (FLAGS, -math.inf),
    "dropped": (FLAGS, -math.inf),
    "shifted": (0.5,),
    "floored": (-1e30,),
    "clamped": (-1e30,),
    "clamped from below": (-1e30,),
}
_STEPS: dict[str, Callable[..., Tensor]] = {
    "times": operator.mul,
    "over": operator.truediv,
    "stretched": operator.mul,
    "shrunk": operator.truediv,
    "plus": operator.add,
    "minus": operator.sub,
    "filled": Tensor.masked_fill,
    "kept": lambda scores, flags, fill: torch.where(flags, scores, fill),
    "dropped": lambda scores, flags, fill: torch.where(flags, fill, scores),
    "shifted": operator.add,
    "floored": lambda x, floor: torch.maximum(x, torch.full((), floor, dtype=x.dtype, device=x.device)),
    "clamped": lambda scores, floor: scores.clamp(min=floor),
    "clamped from below": Tensor.clamp_min,
}
_SWALLOWS_ANY_SCORE = -1e30
_FUSED_KINDS = ("aten::scaled_dot_product_attention", "aten::_scaled_dot_product_flash_attention_for_cpu")
"""The public op, and what autograd turns it into on a CPU."""


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = query @ repeat_heads(key, query).mT * scale
    scores = scores if mask is None else scores + mask
    wide = torch.promote_types(scores.dtype, torch.float32)
    return scores.softmax(-1, dtype=wide).to(value.dtype) @ repeat_heads(value, query)


def _apply(steps: Sequence[str], tensor: Tensor, given: Iterator[Any]) -> Tensor:
    for step in steps:
        tensor = _STEPS[step](tensor, *(next(given) for _ in _STEP_EXAMPLES[step]))
    return tensor


def _scale_and_mask(recipe: Recipe, query: Tensor, given: Iterator[Any]) -> tuple[Tensor, Tensor | None, Any]:
    """The query, and one mask and one scale that do what the recipe's steps do."""
    scale: Any = 1.0
    mask, overwritten = None, []
    for step in (*recipe.query, *recipe.key, *recipe.scores):
        *flags, last = (next(given) for _ in _STEP_EXAMPLES[step])
        if step in ("times", "over"):
            scale = _STEPS[step](scale, last)
        elif step in ("stretched", "shrunk"):
            query = _STEPS[step](query, last)
        if step in ("plus", "minus"):
            term = last.to(recipe.adds_in) if step == "plus" else -last.to(recipe.adds_in)
            mask = term if mask is None else mask + term
        elif flags:
            where = ~flags[0] if step == "kept" else flags[0]
            mask = torch.where(where, last, query.new_zeros((), dtype=recipe.adds_in) if mask is None else mask)
            overwritten += [where] * (fakes.hint(last) > _SWALLOWS_ANY_SCORE)
        elif mask is not None:
            if step in FLOORS.values() and fakes.hint(last) > _SWALLOWS_ANY_SCORE:
                overwritten.append(mask < last)
            mask = _STEPS[step](mask, last)
    if overwritten:  # In a row that is overwritten wholly, no score may show through the mask.
        query = torch.where(functools.reduce(operator.or_, overwritten).all(-1, keepdim=True), 0, query)
    return query, mask, scale


def _unfolded(*args: Any) -> list[Any]:
    """The arguments, with batch and heads apart in each if they are in any. Some models fold them to call `bmm`."""
    query = args[0]
    apart = [each.shape[:2] for each in args if isinstance(each, Tensor) and each.dim() == 4]
    if not apart or query.dim() not in (3, 4):
        return list(args)
    folded = layout.numel(sizes(query.shape)[:-2])
    batch = next((each[0] for each in apart if fakes.plain(each[0]) != 1), 1)
    heads = next((each[1] for each in apart if fakes.plain(each[1]) != 1), -1)
    if fakes.plain(batch) == 1:
        batch = 1 if fakes.plain(heads) == -1 else -1
    return [
        each.unflatten(0, (batch, heads)) if getattr(each, "ndim", 0) == 3 and sizes(each.shape)[0] == folded else each
        for each in args
    ]


def _with_parameters(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    names = ["query", "key", "value", *(f"step_{i}" for i in range(count))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


@functools.cache
def _spelling(recipe: Recipe) -> Spelling:
    steps = (*recipe.query, *recipe.key, *recipe.scores)
    example = [each for step in steps for each in _STEP_EXAMPLES[step]]

    def function(*args: Any) -> Tensor:
        query, key, value, *rest = _unfolded(*args)
        given = iter(rest)
        if recipe.grouped:
            key, value = repeat_heads(key, query), repeat_heads(value, query)
        query = _apply(recipe.query, query, given)
        key = _apply(recipe.key, key.mT if recipe.key_turns == "before its scale" else key, given)
        turned = key.mT if recipe.key_turns == "after its scale" else key
        return _apply(recipe.scores, query @ turned.to(query.dtype), given).softmax(-1).to(value.dtype) @ value

    def arguments(*args: Any) -> tuple[Any, ...]:
        query, key, value, *rest = _unfolded(*args)
        query, mask, scale = _scale_and_mask(recipe, query, iter(rest))
        return query, key.mT if recipe.key_turns == "outside" else key, value, mask, scale

    def applies(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
        return min(query.dim(), key.dim(), value.dim()) >= 2

    value = GROUPED_KEY if recipe.grouped else KEY
    inputs = QUERY, TURNED_KEY if recipe.key_turns == "outside" else value, value, *example
    return Spelling(_with_parameters(function, len(example)), inputs, arguments, applies=applies)


@functools.cache
def _fused(masked: bool, causal: bool, scaled: bool, grouped: bool) -> Spelling:
    def unpack(rest: Sequence[Any]) -> tuple[Any, Any]:
        return rest[0] if masked else None, rest[-1] if scaled else None

    def function(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        mask, scale = unpack(rest)
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )

    def arguments(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
        mask, scale = unpack(rest)
        if causal:
            mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -math.inf)
        return query, key, value, mask, query.shape[-1] ** -0.5 if scale is None else scale

    def zero_masked_rows(
        result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        return result.masked_fill(mask.amax(-1, keepdim=True) == -math.inf, 0)

    key = GROUPED_KEY if grouped else KEY
    example = (QUERY, key, key, *[MASK] * masked, *[0.25] * scaled)
    finish = zero_masked_rows if masked else None
    return Spelling(_with_parameters(function, len(example) - 3), example, arguments, finish, fused=True)


class _Attention(LibraryPattern):
    def spellings_in(self, scene: Scene) -> Sequence[Spelling]:
        found: list[Spelling] = []
        for node in scene.nodes("aten::_softmax"):
            found += map(_spelling, recipes(scene, _scores(scene, node)))
        for node in (each for kind in _FUSED_KINDS for each in scene.nodes(kind)):
            form = scene.forms(scene.ref(node).term)[0]
            query, key, _, *mask = form.operands
            grouped = form.options.get("enable_gqa", query.shape[-3:-2] != key.shape[-3:-2])
            found.append(_fused(bool(mask), form.options["is_causal"], form.options["scale"] is not None, grouped))
        return list(dict.fromkeys(found))

    def admits(self, spelling: Spelling, scene: Scene, nodes: Iterable[fx.Node]) -> bool:
        """Another softmax may have the same steps, but other numbers or dtypes in them."""
        softmaxes = [node for node in nodes if "aten::_softmax" in kinds_of(node.target)]
        return all(spelling in map(_spelling, recipes(scene, _scores(scene, node))) for node in softmaxes)

    def near_misses(self, scene: Scene) -> Iterator[tuple[fx.Node, str]]:
        for node in scene.nodes("aten::_softmax"):
            from_product, reason = obstacle(scene, _scores(scene, node))
            if from_product and reason and any(MATMUL in kinds_of(each.target) for each in readers(node)):
                yield node, reason


def _scores(scene: Scene, softmax: fx.Node) -> Ref:
    return scene.forms(scene.ref(softmax).term)[0].operands[0]


attention = _Attention("attention", [_attention], (QUERY, KEY, KEY, MASK, 0.25))
