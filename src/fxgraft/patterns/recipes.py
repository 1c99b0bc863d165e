"""Reading off a graph the steps by which a model gets from queries and keys to the scores of a softmax."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import layout, traits
from fxgraft.graph.values import dtype_name
from fxgraft.patterns.steps import FILLS, FLOORS, AttentionStep, Recipe
from fxgraft.rewrite.forms import MATMUL, SAFE_SOFTMAX, kinds_of
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.numbers import is_float_input, number_in
from fxgraft.rewrite.search import readers
from fxgraft.rewrite.terms import Form, Ref

SOFTMAXES = ("aten::_softmax", SAFE_SOFTMAX)
_SCALINGS = {"aten::mul": "times", "aten::div": "over"}
_FLOORS = dict(zip(("aten::maximum", "aten::clamp", "aten::clamp_min"), FLOORS, strict=True))
_MOST_STEPS = 32
_MILDEST_FILL = -998244352.0
"""-1e9, as bfloat16 has it."""


def recipes(index: GraphIndex, softmax: fx.Node) -> Iterator[Recipe]:
    """Yield the recipes that may lead to a softmax. Those that take in most come first."""
    weights = index.ref(softmax)
    if SAFE_SOFTMAX in kinds_of(softmax.target):
        name = "safe softmax"
    else:
        zeroed = any("aten::where" in kinds_of(reader.target) for reader in readers(softmax))
        name = "decomposed safe softmax" if zeroed else "softmax"
    return _recipes(index, scores_of(index, softmax), (), _step(name, weights))


def scores_of(index: GraphIndex, softmax: fx.Node) -> Ref:
    return index.operands(index.ref(softmax).term)[0]


def _recipes(
    index: GraphIndex, scores: Any, later: tuple[AttentionStep, ...], softmax: AttentionStep
) -> Iterator[Recipe]:
    for form in index.forms(scores.term)[:1] if isinstance(scores, Ref) and len(later) < _MOST_STEPS else ():
        if _not_real(scores):
            continue
        if form.kind == MATMUL:
            for (query, key), turns, grouped in _products(index, form):
                yield Recipe(query, key, _step("product", scores), later, softmax, turns, grouped)
            continue
        for name, inner, number in _steps(index, scores, form):
            if _flaw(name, number, scores, is_last=not later) is None:
                yield from _recipes(index, inner, (_step(name, scores), *later), softmax)


def obstacle(index: GraphIndex, scores: Any, depth: int = 0) -> tuple[bool, str | None]:
    """Tell whether `scores` come from a product, element by element, and what attention has no place for on the way."""
    for form in index.forms(scores.term)[:1] if isinstance(scores, Ref) and depth < _MOST_STEPS else ():
        if form.kind == MATMUL:
            return True, _not_real(scores)
        steps = [(inner, _flaw(name, number, scores, not depth)) for name, inner, number in _steps(index, scores, form)]
        if not steps and form.style == "pointwise":
            reason = f"its scores pass through {form.kind}, which is neither a scale nor a mask"
            steps = [(operand, reason) for operand in form.operands if _is_as_large(operand, scores)]
        for inner, flaw in steps[:1]:
            found, earlier = obstacle(index, inner, depth + 1)
            return found, earlier or _not_real(scores) or flaw
    return False, None


def _step(name: str, result: Ref) -> AttentionStep:
    return AttentionStep(name, (result.chain()[-1].value.dtype, *result.roundings))


def _steps(index: GraphIndex, scores: Ref, form: Form) -> Iterator[tuple[str, Any, Any]]:
    """Yield each way to read the op that made `scores` as a step: its name, the scores before it, and its number."""
    operands, numbers = form.operands, list(map(number_in, form.operands))
    if (scaled := _scaling(index, scores))[0]:
        yield scaled[0][0].name, scaled[1], None
    elif form.kind in _SCALINGS:  # By a tensor of one element, as a number that depends on a dynamic size is.
        for inner, factor in form.orders():
            if _is_as_large(inner, scores) and _is_scalar(factor):
                yield f"{_SCALINGS[form.kind]} a tensor", inner, None
    elif form.kind == "aten::add":
        for inner, other in form.orders():
            if _is_as_large(inner, scores):  # A mask that many layers share may have a long history.
                yield ("plus", inner, None) if isinstance(other, Ref) else ("shifted", inner, other)
    elif form.kind == "aten::sub" and isinstance(operands[1], Ref) and _is_as_large(operands[0], scores):
        yield "minus", operands[0], None
    elif form.kind == "aten::masked_fill":
        yield _fill("filled with", operands[0], operands[2])
    elif form.kind == "aten::where":
        kept = numbers[2] is not None or _is_scalar(operands[2])
        yield _fill("kept or", operands[1], operands[2]) if kept else _fill("dropped for", operands[2], operands[1])
    elif form.kind in _FLOORS and all(operand is None for operand in operands[2:]):
        inner = int(numbers[0] is not None)
        yield _FLOORS[form.kind], operands[inner], numbers[1 - inner]


def _fill(name: str, inner: Any, fill: Any) -> tuple[str, Any, Any]:
    number = number_in(fill)
    return f"{name} a tensor" if number is None and _is_scalar(fill) else name, inner, number


def _flaw(name: str, number: Any, scores: Ref, is_last: bool) -> str | None:
    """Say why a step is no part of attention. A score that is overwritten is masked only by a very low number."""
    value = fakes.hint(number)
    if name == "shifted" and value != 0:
        return f"it adds the number {value} to its scores"
    if name in (*FILLS, *FLOORS):
        dtype = _narrowest(scores)
        if value is None or not dtype.is_floating_point or not value <= max(_MILDEST_FILL, torch.finfo(dtype).min):
            shown = "a tensor" if value is None else value
            return f"it sets scores to {shown}, and only -1e9 or less, or the dtype's minimum, is a mask"
    if name in FLOORS and not is_last:
        return "it goes on to change its scores after it has clamped them"
    return None


def _not_real(scores: Ref) -> str | None:
    dtype = next((ref.dtype for ref in scores.chain() if not ref.value.is_floating_point()), None)
    return None if dtype is None else f"its scores are {dtype_name(dtype)}, and attention is for real floating point"


def _products(index: GraphIndex, form: Form) -> Iterator[tuple[Any, str, bool]]:
    """Yield the scalings of query and key, where the key turns, and whether its heads are grouped."""
    operands = form.operands
    query, key = (_scaling(index, operand, before_product=True) for operand in operands)
    for steps in itertools.product(dict.fromkeys([query[0], ()]), dict.fromkeys([key[0], ()])):
        repeats = is_repeated(key[1] if steps[1] else operands[1])
        places = ["after its scale", "before its scale"][: 1 + bool(steps[1])]
        for grouped, place in itertools.product([True, False][not repeats :], places):
            yield steps, place, grouped
        if not any(map(_swaps_last_two, (*operands[1].chain(), *key[1].chain()))):
            yield steps, "outside", False


def _scaling(index: GraphIndex, value: Ref, before_product: bool = False) -> tuple[tuple[AttentionStep, ...], Ref]:
    """Give the step that scaled a value by a number, if one did, and the value before it."""
    for form in index.forms(value.term)[:1]:
        for inner, number in form.orders() if form.kind in _SCALINGS and not _not_real(value) else ():
            if isinstance(inner, Ref) and _is_plain_number(number) and not (before_product and _is_extreme(number)):
                return (_step(_SCALINGS[form.kind], value),), inner
    return (), value


def _is_extreme(factor: Any) -> bool:
    """Tell whether a scale may be there to keep the product in range, so that it must stay ahead of it."""
    size = fakes.hint(number_in(factor))
    return size is None or not 2.0**-16 <= abs(size) <= 2.0**16


def _is_scalar(operand: Any) -> bool:
    return isinstance(operand, Ref) and not operand.shape


def _is_plain_number(operand: Any) -> bool:
    number = number_in(operand)
    from_a_size = isinstance(operand, Ref) and fakes.symbols_in(number) and not is_float_input(number)
    return number is not None and not from_a_size


def _narrowest(scores: Ref) -> torch.dtype:
    return min((ref.value.dtype for ref in scores.chain()), key=lambda dtype: dtype.itemsize)


def _is_as_large(operand: Any, scores: Ref) -> bool:
    return isinstance(operand, Ref) and fakes.to_sympy(operand.value.numel()) == fakes.to_sympy(scores.value.numel())


def _swaps_last_two(ref: Ref) -> bool:
    if ref.parent is None or ref.node is None or ref.node.target not in traits.PERMUTES:
        return False
    rank = len(ref.shape)
    return layout.order_of(ref.node, rank) == [*range(rank - 2), rank - 1, rank - 2]


def is_repeated(heads: Ref) -> bool:
    """Tell whether some view on the way to a key or value repeats its elements."""
    return any(
        ref.parent is not None
        and getattr(ref.node, "target", None) is torch.ops.aten.expand.default
        and ref.layout != ref.parent.layout
        for ref in heads.chain()
    )
