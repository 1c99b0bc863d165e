"""Reading off a graph the steps by which a model gets from queries and keys to the scores of a softmax."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fxgraft._torch import fakes
from fxgraft.graph import layout
from fxgraft.rewrite.forms import MATMUL
from fxgraft.rewrite.numbers import is_float_input, number_in
from fxgraft.rewrite.scene import Scene
from fxgraft.rewrite.terms import Form, Ref

_SCALINGS = {"aten::mul": "times", "aten::div": "over"}
FLOORS = {"aten::maximum": "floored", "aten::clamp": "clamped", "aten::clamp_min": "clamped from below"}
_FILLS = ("filled", "kept", "dropped")
_MOST_STEPS = 32
_MILDEST_FILL = -1e9


class Recipe(NamedTuple):
    query: tuple[str, ...]
    key: tuple[str, ...]
    scores: tuple[str, ...]
    key_turns: str
    """Where the key is transposed. "outside" is for a model with no plain transpose, as with an `einsum`."""
    grouped: bool
    adds_in: torch.dtype | None
    """The dtype that the scores are rounded to once the last mask has met them."""


def recipes(
    scene: Scene, scores: Any, later: tuple[str, ...] = (), adds_in: torch.dtype | None = None
) -> Iterator[Recipe]:
    """The recipes that may lead to `scores`, and on through the `later` steps. Those that take in most come first."""
    for form in scene.forms(scores.term)[:1] if isinstance(scores, Ref) and len(later) < _MOST_STEPS else ():
        if form.kind == MATMUL:
            for (query, key), turns, grouped in _products(scene, form):
                yield Recipe(query, key, later, turns, grouped, adds_in)
            continue
        for step, inner, number in _steps(scene, scores, form):
            if _flaw(step, number, scores) is None:
                masks = step in ("plus", "minus", *_FILLS)
                yield from recipes(scene, inner, (step, *later), adds_in or (_narrowest(scores) if masks else None))


def obstacle(scene: Scene, scores: Any, depth: int = 0) -> tuple[bool, str | None]:
    """Whether `scores` come from a product, element by element, and what on the way attention has no place for."""
    for form in scene.forms(scores.term)[:1] if isinstance(scores, Ref) and depth < _MOST_STEPS else ():
        if form.kind == MATMUL:
            return True, None
        steps = [(inner, _flaw(step, number, scores)) for step, inner, number in _steps(scene, scores, form)]
        if not steps and form.style == "pointwise":
            reason = f"its scores pass through {form.kind}, which is neither a scale nor a mask"
            steps = [(each, reason) for each in form.operands if _is_as_large(each, scores)]
        for inner, flaw in steps[:1]:
            found, earlier = obstacle(scene, inner, depth + 1)
            return found, earlier or flaw
    return False, None


def _steps(scene: Scene, scores: Ref, form: Form) -> Iterator[tuple[str, Any, Any]]:
    """Each way to read the op that made `scores` as a step: its name, the scores before it, and its number."""
    operands, numbers = form.operands, list(map(number_in, form.operands))
    if (scaled := _scaling(scene, scores))[0]:
        yield scaled[0][0], scaled[1], None
    elif form.kind in _SCALINGS:  # By a tensor of one element, as a number that depends on a dynamic size is.
        for inner, factor in form.orders():
            if _is_as_large(inner, scores) and isinstance(factor, Ref) and not factor.shape:
                yield "stretched" if form.kind == "aten::mul" else "shrunk", inner, None
    elif form.kind == "aten::add":
        for inner, other in form.orders():
            if _is_as_large(inner, scores):  # A mask that many layers share may have a long history.
                yield ("plus", inner, None) if isinstance(other, Ref) else ("shifted", inner, other)
    elif form.kind == "aten::sub" and isinstance(operands[1], Ref):
        yield "minus", operands[0], None
    elif form.kind == "aten::masked_fill":
        yield "filled", operands[0], numbers[2]
    elif form.kind == "aten::where":
        yield ("kept", operands[1], numbers[2]) if numbers[2] is not None else ("dropped", operands[2], numbers[1])
    elif form.kind in FLOORS and all(each is None for each in operands[2:]):
        inner = int(numbers[0] is not None)
        yield FLOORS[form.kind], operands[inner], numbers[1 - inner]


def _flaw(step: str, number: Any, scores: Ref) -> str | None:
    """A score that is overwritten counts as masked only by a number that would swallow it if added."""
    value = fakes.hint(number)
    if step == "shifted" and value != 0:
        return f"it adds the number {value} to its scores"
    if step in (*_FILLS, *FLOORS.values()):
        dtype = _narrowest(scores)
        if value is None or not dtype.is_floating_point or value > max(_MILDEST_FILL, torch.finfo(dtype).min):
            shown = "a tensor" if value is None else value
            return f"it sets scores to {shown}, and only -1e9 or less, or the dtype's minimum, is a mask"
    return None


def _products(scene: Scene, form: Form) -> Iterator[tuple[Any, str, bool]]:
    """The scalings of query and key, where the key turns, and whether its heads are grouped."""
    operands = form.operands
    query, key = (_scaling(scene, each) for each in operands)
    for steps in itertools.product(dict.fromkeys([query[0], ()]), dict.fromkeys([key[0], ()])):
        repeats = any(_repeats(each) for each in (key[1] if steps[1] else operands[1]).chain())
        places = ["after its scale", "before its scale"][: 1 + bool(steps[1])]
        for grouped, place in itertools.product([True, False][not repeats :], places):
            yield steps, place, grouped
        if not any(map(_swaps_last_two, (*operands[1].chain(), *key[1].chain()))):
            yield steps, "outside", False


def _scaling(scene: Scene, value: Ref) -> tuple[tuple[str, ...], Ref]:
    """The step that scaled a value by a number, if one did, and the value before it."""
    for form in scene.forms(value.term)[:1]:
        for inner, number in form.orders() if form.kind in _SCALINGS else ():
            if isinstance(inner, Ref) and _is_plain_number(number):
                return (_SCALINGS[form.kind],), inner
    return (), value


def _is_plain_number(operand: Any) -> bool:
    number = number_in(operand)
    from_a_size = isinstance(operand, Ref) and fakes.symbols_in(number) and not is_float_input(number)
    return number is not None and not from_a_size


def _narrowest(scores: Ref) -> torch.dtype:
    return min((each.value.dtype for each in scores.chain()), key=lambda dtype: dtype.itemsize)


def _is_as_large(operand: Any, scores: Ref) -> bool:
    return isinstance(operand, Ref) and fakes.plain(operand.value.numel()) == fakes.plain(scores.value.numel())


def _swaps_last_two(ref: Ref) -> bool:
    if ref.parent is None or ref.node is None or ref.node.target not in layout.PERMUTES:
        return False
    rank = len(ref.shape)
    return layout.order_of(ref.node, rank) == [*range(rank - 2), rank - 1, rank - 2]


def _repeats(ref: Ref) -> bool:
    expands = ref.node is not None and ref.node.target is torch.ops.aten.expand.default
    return expands and ref.parent is not None and ref.layout != ref.parent.layout
