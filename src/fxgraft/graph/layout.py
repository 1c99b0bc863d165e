"""What a chain of views does to a tensor's elements, in a form that does not depend on how it was spelled.

A value is taken as its elements in row-major order. A reshape then does nothing, and `transpose`, `permute`, `chunk`,
`slice` and the rest are each a set of strides over the elements before them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.fakes import Size
from fxgraft.graph.queries import arguments
from fxgraft.graph.traits import PERMUTES, REINDEXING_VIEWS, RESHAPES, SPLITS, aten
from fxgraft.graph.values import shape_of, sizes, strides, value_of


class Strided(NamedTuple):
    dims: tuple[tuple[Size, Size], ...]
    """Sizes with their strides; none is of size 1, and no two neighbours could be one."""
    offset: Size


IndexMap: TypeAlias = tuple[Strided, ...]
"""The last step indexes the elements of the one before it. One step serves until a reshape needs a copy."""


def whole(shape: Sequence[Size]) -> IndexMap:
    """Return the index map that has every element, in order."""
    return (_step([numel(shape)], [1], 0),)


def numel(shape: Sequence[Size]) -> Size:
    return _normal(math.prod(shape))


def row_major(shape: Sequence[Size]) -> tuple[Size, ...]:
    """Return the strides of a contiguous tensor, with 0 for a dimension of size 1."""
    return tuple(0 if size == 1 else numel(shape[dim + 1 :]) for dim, size in enumerate(shape))


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Return what `Tensor.is_contiguous` does, but add no guard."""
    return strides(tensor) == row_major(sizes(tensor.shape))


def is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether several of its elements are one in memory, so that it cannot be written."""
    return any(step == 0 and size != 1 for size, step in zip(sizes(tensor.shape), strides(tensor), strict=True))


def base_of(node: fx.Node) -> fx.Node | None:
    """Return the tensor that `node` is a view of, if `follow` knows that kind of view."""
    target = node.target
    if target is operator.getitem and getattr(node.args[0], "target", None) in SPLITS:
        return node.args[0].args[0]  # type: ignore[union-attr, return-value]
    return node.args[0] if target in REINDEXING_VIEWS else None  # type: ignore[return-value]


def follow(layout: IndexMap, node: fx.Node) -> IndexMap:
    """Return the layout of the view `node`, given that of its base."""
    if node.target in RESHAPES:
        return layout
    before, after = shape_of(base_of(node)), shape_of(node)
    if node.target is aten.expand.default:
        return broadcast(layout, before, after)
    if node.target in PERMUTES:
        return permute(layout, before, order_of(node, len(before)))
    return window(layout, before, after, *bounds(node))


def permute(layout: IndexMap, shape: Sequence[Size], order: Sequence[int]) -> IndexMap:
    if _strides_as(layout[-1], shape) is None and (parts := _parts_of(layout[-1], shape)):
        dims = [part for dim in order for part in parts[dim]]
        return _close(layout[:-1], [size for size, _ in dims], [step for _, step in dims], layout[-1].offset)
    rest, steps, offset = _open(layout, shape)
    return _close(rest, [shape[dim] for dim in order], [steps[dim] for dim in order], offset)


def broadcast(layout: IndexMap, shape: Sequence[Size], to: Sequence[Size]) -> IndexMap:
    if shape == to or numel(shape) == numel(to):
        return layout
    rest, steps, offset = _open(layout, shape)
    return _close(rest, to, [0] * (len(to) - len(shape)) + steps, offset)


def window(
    layout: IndexMap, shape: Sequence[Size], result: Sequence[Size], dim: int, start: Size, step: Size
) -> IndexMap:
    """Return a slice along `dim`, or a selection from it where `result` has one dimension fewer."""
    rest, steps, offset = _open(layout, shape)
    if isinstance(start, int) and isinstance(shape[dim], int):
        start = min(max(start + shape[dim] if start < 0 else start, 0), shape[dim])
    elif start.is_negative if isinstance(start, sympy.Expr) else start < 0:
        start = start + shape[dim]
    offset = offset + start * steps[dim]
    steps[dim] = steps[dim] * step
    if len(result) < len(shape):
        del steps[dim]
    return _close(rest, result, steps, offset)


def first_of_batch(layout: IndexMap, shape: Sequence[Size]) -> IndexMap | None:
    """Return the layout of `tensor[0]`, if every `tensor[i]` is the same elements."""
    rest, steps, offset = _open(layout, shape)
    return _close(rest, shape[1:], steps[1:], offset) if steps[0] == 0 else None


def order_of(node: fx.Node, rank: int) -> list[int]:
    """Return the dimensions that one of `PERMUTES` gives, in order."""
    args: Any = node.args
    if node.target is aten.permute.default:
        return [dim % rank for dim in args[1]]
    order = list(range(rank))
    if rank > 1:
        first, second = args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return order


def bounds(node: fx.Node) -> tuple[int, Size, Size]:
    """Return the dimension, start and step of a slice or a selection, of its scatter, or of one part of a split."""
    if node.target is not operator.getitem:
        given = {name: fakes.to_sympy(value_of(arg)) for name, arg in arguments(node).items()}
        start = given.get("index", given.get("start"))
        return given["dim"], 0 if start is None else start, given.get("step", 1)
    split: Any = node.args[0]
    dim, index = arguments(split)["dim"], node.args[1] % len(value_of(split))  # type: ignore[operator]
    if split.target is aten.unbind.int:
        return dim, index, 1
    return dim, sum(fakes.to_sympy(part.shape[dim]) for part in value_of(split)[:index]), 1


def _open(layout: IndexMap, shape: Sequence[Size]) -> tuple[IndexMap, list[Size], Size]:
    """Return the last step as a stride for each dimension of `shape`, after the steps before it; or a new step."""
    steps = _strides_as(layout[-1], shape)
    if steps is not None:
        return layout[:-1], steps, layout[-1].offset
    return layout, list(row_major(shape)), 0


def _strides_as(step: Strided, shape: Sequence[Size]) -> list[Size] | None:
    left = list(step.dims)
    steps: list[Size] = []
    taken: Size = 1
    for size in reversed(shape):
        if size == 1:
            steps.append(0)
            continue
        if not left:
            return None
        steps.append(_normal(left[-1][1] * taken))
        taken = _normal(taken * size)
        if taken == left[-1][0]:
            left.pop()
            taken = 1
    return None if left else steps[::-1]


def _parts_of(step: Strided, shape: Sequence[Size]) -> list[list[tuple[Size, Size]]] | None:
    """Return for each dimension of `shape` the step's dimensions that were folded into it, as heads often are."""
    left = list(step.dims)
    parts: list[list[tuple[Size, Size]]] = []
    for wanted in reversed(shape):
        parts.insert(0, [])
        while wanted != 1:
            if not left:
                return None
            size, stride = left.pop()
            if (rest := _quotient(wanted, size)) is not None:
                parts[0].insert(0, (size, stride))
                wanted = rest
            elif (rest := _quotient(size, wanted)) is not None:
                parts[0].insert(0, (wanted, stride))
                left.append((rest, _normal(stride * wanted)))
                wanted = 1
            else:
                return None
    return None if left else parts


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """Return the quotient if it is whole whatever the dynamic sizes are, and else None."""
    quotient = sympy.cancel(sympy.sympify(dividend) / divisor) if 0 not in (dividend, divisor) else None
    return _normal(quotient) if quotient is not None and sympy.denom(sympy.together(quotient)) == 1 else None


def _close(rest: IndexMap, shape: Sequence[Size], steps: Sequence[Size], offset: Size) -> IndexMap:
    last = _step(shape, steps, offset)
    if rest and (last,) == whole([size for size, _ in rest[-1].dims]):
        return rest
    return (*rest, last)


def _step(shape: Sequence[Size], steps: Sequence[Size], offset: Size) -> Strided:
    dims: list[tuple[Size, Size]] = []
    for size, step in zip(shape, steps, strict=True):
        if size == 1:
            continue
        if dims and dims[-1][1] == _normal(size * step):
            size = size * dims.pop()[0]
        dims.append((_normal(size), _normal(step)))
    return Strided(tuple(dims), _normal(offset))


def _normal(number: Size) -> Size:
    if type(number) is int:
        return number
    return int(number) if number.is_Integer else number.expand()
