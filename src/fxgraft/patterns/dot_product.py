"""Attention: `softmax(query @ key.T * scale + mask) @ value`.

`query`, `key` and `value` are `[..., heads, positions, size]`, and `key` and `value` may have fewer heads, each of
which serves a run of the query's. `mask` is added to the scores, or is None. A row that is masked wholly with `-inf`
gives NaN.

Models scale and mask in too many orders to list. So the steps before each softmax are read off the graph as a recipe,
and the spelling for that recipe is then matched like any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import layout
from fxgraft.graph.values import sizes, widened
from fxgraft.lower.attention import expand_heads, repeat_heads
from fxgraft.patterns.folding import Folded, as_the_model_computes, zero_masked_rows
from fxgraft.patterns.library import LibraryPattern
from fxgraft.patterns.recipes import SOFTMAXES, is_repeated, obstacle, recipes, scores_of
from fxgraft.patterns.steps import FILLS, FLOORS, SUMS, TENSOR_FILLS, TENSOR_SCALINGS, Recipe
from fxgraft.rewrite.forms import MATMUL, SAFE_SOFTMAX, kinds_of
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import Spelling, example_tensor, with_parameters
from fxgraft.rewrite.search import readers

QUERY, KEY, GROUPED_KEY = example_tensor(2, 4, 3, 8), example_tensor(2, 4, 5, 8), example_tensor(2, 2, 5, 8)
TURNED_KEY = example_tensor(2, 4, 8, 5)
MASK, FLAGS = example_tensor(2, 1, 3, 5), example_tensor(2, 1, 3, 5, dtype=torch.bool)

_STEP_EXAMPLES: dict[str, tuple[Any, ...]] = {
    "times": (0.25,),
    "over": (4.0,),
    "shifted": (0.5,),
    **dict.fromkeys(TENSOR_SCALINGS, (example_tensor(),)),
    **dict.fromkeys(SUMS, (MASK,)),
    **dict.fromkeys(FILLS, (FLAGS, -256.0)),
    **dict.fromkeys(TENSOR_FILLS, (FLAGS, example_tensor())),
    **dict.fromkeys(FLOORS, (-256.0,)),
}
_FUSED_KINDS = ("aten::scaled_dot_product_attention", "aten::_scaled_dot_product_flash_attention_for_cpu")
"""The public op, and what autograd turns it into on a CPU."""


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = (widened(query) @ widened(repeat_heads(key, query)).mT * scale).to(query.dtype)
    scores = scores if mask is None else scores + mask
    return widened(scores).softmax(-1).to(value.dtype) @ repeat_heads(value, query)


def unfolded(*args: Any) -> list[Any]:
    """Return the arguments with batch and heads apart in each if they are in any. Some models fold them for `bmm`."""
    query = args[0]
    apart = [arg.shape[:2] for arg in args if isinstance(arg, Tensor) and arg.dim() == 4]
    if not apart or query.dim() not in (3, 4):
        return list(args)
    folded = layout.numel(sizes(query.shape)[:-2])
    batch = next((pair[0] for pair in apart if fakes.to_sympy(pair[0]) != 1), 1)
    heads = next((pair[1] for pair in apart if fakes.to_sympy(pair[1]) != 1), -1)
    if fakes.to_sympy(batch) == 1:
        batch = 1 if fakes.to_sympy(heads) == -1 else -1
    return [
        arg.unflatten(0, (batch, heads)) if getattr(arg, "ndim", 0) == 3 and sizes(arg.shape)[0] == folded else arg
        for arg in args
    ]


def _names(operands: int) -> list[str]:
    return ["query", "key", "value", *(f"step_{i}" for i in range(operands))]


@dataclass(eq=False)
class AttentionSpelling(Spelling):
    recipe: Recipe | None = None
    """None for a call of torch's op, whose operands are its mask and its scale, where it has them."""
    is_causal: bool = False


@functools.cache
def _spelling(recipe: Recipe, fused: bool) -> Spelling:
    example = [operand for step in recipe.steps for operand in _STEP_EXAMPLES[step.name]]
    # Equal constants would be traced as one, and could not each capture their own.
    example = [operand * count if isinstance(operand, float) else operand for count, operand in enumerate(example, 1)]

    def function(*args: Any) -> Tensor:
        return recipe.run(*unfolded(*args))

    def arguments(*args: Any) -> tuple[Any, ...]:
        return Folded.of(recipe, *unfolded(*args)).arguments()

    def finish(result: Tensor, *args: Any) -> Tensor:
        return as_the_model_computes(recipe, result, unfolded(*args))

    def applies(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
        return min(query.dim(), key.dim(), value.dim()) >= 2

    value = GROUPED_KEY if recipe.grouped else KEY
    inputs = QUERY, TURNED_KEY if recipe.key_turns == "outside" else value, value, *example
    named = with_parameters(function, _names(len(example)))
    return AttentionSpelling(named, inputs, arguments, finish, applies, fused, recipe=recipe)


@functools.cache
def _fused(masked: bool, causal: bool, scaled: bool, grouped: bool, repeated: bool) -> Spelling:
    """Spell a call of torch's op, whose heads are `grouped` by `enable_gqa` or `repeated` by the model before it."""

    def unpack(rest: Sequence[Any]) -> tuple[Any, Any]:
        return rest[0] if masked else None, rest[-1] if scaled else None

    def function(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        mask, scale = unpack(rest)
        if repeated:
            key, value = (expand_heads(heads, query) for heads in (key, value))
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )

    def arguments(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
        mask, scale = unpack(rest)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -math.inf)
        if causal:
            seen = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
            mask = torch.where(seen, query.new_zeros(()) if mask is None else mask, -math.inf)
        return query, key, value, mask, query.shape[-1] ** -0.5 if scale is None else scale

    def finish(result: Tensor, *args: Any) -> Tensor:
        return zero_masked_rows(result, arguments(*args)[3]) if masked else result

    key = GROUPED_KEY if grouped or repeated else KEY
    example = (QUERY, key, key, *[MASK] * masked, *[0.25] * scaled)
    named = with_parameters(function, _names(len(example) - 3))
    return AttentionSpelling(named, example, arguments, finish, fused=True, is_causal=causal)


class Attention(LibraryPattern):
    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        found = [spelling for node in _softmaxes(index) for spelling in _spellings_at(index, node)]
        for node in (call for kind in _FUSED_KINDS for call in index.nodes(kind)):
            form = index.forms(index.ref(node).term)[0]
            query, key, value, *mask = form.operands
            grouped = form.options.get("enable_gqa", query.shape[-3:-2] != key.shape[-3:-2])
            call = bool(mask), form.options["is_causal"], form.options["scale"] is not None, grouped
            if is_repeated(key) and is_repeated(value):
                found.insert(0, _fused(*call, True))
            found.append(_fused(*call, False))
        return list(dict.fromkeys(found))

    def admits(self, spelling: Spelling, index: GraphIndex, nodes: Iterable[fx.Node]) -> bool:
        """Return whether the spelling is for this softmax. Another may have the same steps but other numbers."""
        softmaxes = [node for node in nodes if not kinds_of(node.target).isdisjoint(SOFTMAXES)]
        return all(spelling in _spellings_at(index, node) for node in softmaxes)

    def near_misses(self, index: GraphIndex) -> Iterator[tuple[fx.Node, str]]:
        for node in _softmaxes(index):
            from_product, reason = obstacle(index, scores_of(index, node))
            if from_product and reason and any(MATMUL in kinds_of(reader.target) for reader in readers(node)):
                yield node, reason


def _softmaxes(index: GraphIndex) -> list[fx.Node]:
    return [node for kind in SOFTMAXES for node in index.nodes(kind)]


def _spellings_at(index: GraphIndex, softmax: fx.Node) -> Iterator[Spelling]:
    """Return a softmax's spellings. A `_safe_softmax` that the model did not call is torch's own attention."""
    calls = softmax.meta.get("source_fn_stack")
    fused = SAFE_SOFTMAX in kinds_of(softmax.target) and bool(calls) and "softmax" not in str(calls[-1][1])  # type: ignore[index]
    return (_spelling(recipe, fused) for recipe in recipes(index, softmax))


attention = Attention("attention", [_attention], (QUERY, KEY, KEY, MASK, 0.25))
attention.document("is `softmax(query @ key.mT * scale + mask) @ value`. `key` and `value` may have fewer heads.")
