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
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft._torch import fakes
from fxgraft.graph import layout
from fxgraft.graph.values import sizes
from fxgraft.lower.attention import repeat_heads
from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.forms import MATMUL
from fxgraft.rewrite.numbers import number_in
from fxgraft.rewrite.pattern import Spelling, example_tensor
from fxgraft.rewrite.scene import Scene
from fxgraft.rewrite.terms import Ref

QUERY, KEY, GROUPED_KEY = example_tensor(2, 4, 3, 8), example_tensor(2, 4, 5, 8), example_tensor(2, 2, 5, 8)
TURNED_KEY = example_tensor(2, 4, 8, 5)
MASK, FLAGS = example_tensor(2, 1, 3, 5), example_tensor(2, 1, 3, 5, dtype=torch.bool)

_SCALINGS = {"aten::mul": "times", "aten::div": "over"}
_STEP_EXAMPLES: dict[str, tuple[Any, ...]] = {
    "times": (0.25,),
    "over": (4.0,),
    "plus": (MASK,),
    "minus": (MASK,),
    "filled": (FLAGS, -math.inf),
    "kept": (FLAGS, -math.inf),
    "dropped": (FLAGS, -math.inf),
}
_SWALLOWS_ANY_SCORE = -1e30
_FUSED_KINDS = ("aten::scaled_dot_product_attention", "aten::_scaled_dot_product_flash_attention_for_cpu")
"""The public op, and what autograd turns it into on a CPU."""


class Recipe(NamedTuple):
    query: tuple[str, ...]
    key: tuple[str, ...]
    scores: tuple[str, ...]
    key_turns: str
    """Where the key is transposed. "outside" is for a model with no plain transpose, as with an `einsum`."""
    grouped: bool


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = query @ repeat_heads(key, query).mT * scale
    scores = scores if mask is None else scores + mask
    wide = torch.promote_types(scores.dtype, torch.float32)
    return scores.softmax(-1, dtype=wide).to(value.dtype) @ repeat_heads(value, query)


def _apply(steps: Sequence[str], tensor: Tensor, given: Iterator[Any]) -> Tensor:
    for step in steps:
        first = next(given)
        if step in ("times", "over"):
            tensor = tensor * first if step == "times" else tensor / first
        elif step in ("plus", "minus"):
            tensor = tensor + first if step == "plus" else tensor - first
        elif step == "filled":
            tensor = tensor.masked_fill(first, next(given))
        else:
            tensor = (
                torch.where(first, tensor, next(given)) if step == "kept" else torch.where(first, next(given), tensor)
            )
    return tensor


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
        given, scale, mask = iter(rest), 1.0, None
        for step in steps:
            first = next(given)
            if step in ("times", "over"):
                scale = scale * first if step == "times" else scale / first
                mask = None if mask is None else _apply([step], mask, iter([first]))
            elif step in ("plus", "minus"):
                first = first if first.is_floating_point() else first.to(query.dtype)
                first = first if step == "plus" else -first
                mask = first if mask is None else mask + first
            else:
                mask = torch.where(
                    ~first if step == "kept" else first, next(given), query.new_zeros(()) if mask is None else mask
                )
        return query, key.mT if recipe.key_turns == "outside" else key, value, mask, scale

    def applies(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
        """A score that is overwritten counts as masked only by a number that would swallow it if added."""
        fills = [
            each
            for each, sample in zip(rest, example, strict=True)
            if sample is not FLAGS and sample is not MASK and sample == -math.inf
        ]
        floor = max(_SWALLOWS_ANY_SCORE, torch.finfo(query.dtype).min)
        return min(query.dim(), key.dim(), value.dim()) >= 2 and all(fakes.hint(each) <= floor for each in fills)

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
            found += map(_spelling, _recipes(scene, scene.forms(scene.ref(node).term)[0].operands[0], ()))
        for node in (each for kind in _FUSED_KINDS for each in scene.nodes(kind)):
            form = scene.forms(scene.ref(node).term)[0]
            query, key, _, *mask = form.operands
            grouped = form.options.get("enable_gqa", query.shape[-3:-2] != key.shape[-3:-2])
            found.append(_fused(bool(mask), form.options["is_causal"], form.options["scale"] is not None, grouped))
        return list(dict.fromkeys(found))


def _recipes(scene: Scene, scores: Any, later: tuple[str, ...]) -> Iterator[Recipe]:
    """The recipes that may lead to `scores`, and on through the `later` steps. Those that take in most come first."""
    for form in scene.forms(scores.term)[:1] if isinstance(scores, Ref) else ():
        operands = form.operands
        if form.kind == MATMUL:
            query, key = (_scaling(scene, each) for each in operands)
            for steps in itertools.product(dict.fromkeys([query[0], ()]), dict.fromkeys([key[0], ()])):
                repeats = any(_repeats(each) for each in (key[1] if steps[1] else operands[1]).chain())
                places = ["after its scale", "before its scale"][: 1 + bool(steps[1])]
                for grouped, place in itertools.product([True, False][not repeats :], places):
                    yield Recipe(*steps, later, place, grouped)
                if not any(map(_swaps_last_two, (*operands[1].chain(), *key[1].chain()))):
                    yield Recipe(*steps, later, "outside", False)
        elif _scaling(scene, scores)[0]:
            step, inner = _scaling(scene, scores)
            yield from _recipes(scene, inner, (*step, *later))
        elif form.kind == "aten::add":
            # A mask that many layers share may have a long history; the scores are as large as their sum.
            for each in operands:
                if (
                    isinstance(each, Ref)
                    and fakes.plain(each.value.numel()) == fakes.plain(scores.value.numel())
                    and len(later) < 32
                ):
                    yield from _recipes(scene, each, ("plus", *later))
        elif form.kind == "aten::sub":
            yield from _recipes(scene, operands[0], ("minus", *later)) if len(later) < 32 else ()
        elif form.kind == "aten::masked_fill":
            yield from _recipes(scene, operands[0], ("filled", *later))
        elif form.kind == "aten::where":
            kept = number_in(operands[2]) is not None
            yield from _recipes(scene, operands[1 if kept else 2], ("kept" if kept else "dropped", *later))


def _scaling(scene: Scene, value: Ref) -> tuple[tuple[str, ...], Ref]:
    """The step that scaled a value by a number, if one did, and the value before it."""
    for form in scene.forms(value.term)[:1]:
        for inner, number in form.orders() if form.kind in _SCALINGS else ():
            if isinstance(inner, Ref) and number_in(number) is not None:
                return (_SCALINGS[form.kind],), inner
    return (), value


def _swaps_last_two(ref: Ref) -> bool:
    if ref.parent is None or ref.node is None or ref.node.target not in layout.PERMUTES:
        return False
    rank = len(ref.shape)
    return layout.order_of(ref.node, rank) == [*range(rank - 2), rank - 1, rank - 2]


def _repeats(ref: Ref) -> bool:
    expands = ref.node is not None and ref.node.target is torch.ops.aten.expand.default
    return expands and ref.parent is not None and ref.layout != ref.parent.layout


attention = _Attention("attention", [_attention], (QUERY, KEY, KEY, MASK, 0.25))
