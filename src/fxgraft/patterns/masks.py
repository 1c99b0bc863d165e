"""Proving what a mask holds on and below its diagonal, and above it, for every size that the graph serves.

One element of the mask is followed back through the ops that build it, with symbols for its indices. A position is a
linear expression in those and the dynamic sizes, so a comparison is decided from their bounds. An op that is not known
here, a comparison that could go either way, and any input or buffer end the proof.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import arguments, effects, layout, op_name, traits
from fxgraft.graph.values import attribute, evaluate, mode_of, shape_of, value_of
from fxgraft.rewrite.forms import is_pointwise
from fxgraft.rewrite.terms import seen_through

Index = tuple[Any, ...]

_LONGEST = 2**31 - 1
"""No dimension of a mask is taken to be longer."""
_FILLED: dict[str, Any] = {"zeros": 0, "ones": 1, "full": "fill_value", "scalar_tensor": "s", "fill": "value"}
_LINEAR: dict[str, Callable[..., Any]] = {
    "add": lambda left, right, alpha=1: left + alpha * right,
    "sub": lambda left, right, alpha=1: left - alpha * right,
    "rsub": lambda left, right, alpha=1: right - alpha * left,
    "mul": operator.mul,
    "neg": operator.neg,
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class NotKnown(Exception):
    """An element's value cannot be proved. The message is to follow the words "its mask"."""


def triangles(mask: fx.Node, queries: fakes.Size, keys: fakes.Size) -> tuple[Any, Any]:
    """Return the one number that a mask has where `key <= query`, and the one that it has elsewhere, or raise."""
    row, column = sympy.Dummy(integer=True), sympy.Dummy(integer=True)
    found = []
    for first, last in ((0, row), (row + 1, keys - 1)):
        proof = _Proof(mask.graph, {row: (0, queries - 1), column: (first, last)})
        found.append(proof.broadcast(mask, (*map(proof.anywhere, shape_of(mask)[:-2]), row, column)))
        if isinstance(found[-1], sympy.Basic):
            raise NotKnown("changes with the position")
    return found[0], found[1]


class _Proof:
    """A proof works out elements, as numbers or linear expressions, for all indices within some bounds."""

    def __init__(self, graph: fx.Graph, bounds: dict[sympy.Symbol, tuple[Any, Any]]) -> None:
        self._bounds, self._sizes = bounds, getattr(mode_of(graph).shape_env, "var_to_range", {})
        self._known: dict[tuple[fx.Node, Index], Any] = {}

    def anywhere(self, size: fakes.Size) -> Any:
        """Return an index that stands for every place along a dimension."""
        self._bounds[index := sympy.Dummy(integer=True)] = 0, size - 1
        return index

    def broadcast(self, operand: Any, index: Index) -> Any:
        """Return the element of a tensor or a number that a pointwise op reads at `index`."""
        if not isinstance(value_of(operand), torch.Tensor):
            return fakes.to_sympy(value_of(operand))
        shape = shape_of(operand)
        own = tuple(0 if size == 1 else at for size, at in zip(shape, index[len(index) - len(shape) :], strict=True))
        if (operand, own) not in self._known:
            self._known[operand, own] = self._stored(self._element(operand, own), value_of(operand).dtype)
        return self._known[operand, own]

    def _stored(self, value: Any, dtype: torch.dtype) -> Any:
        """Return a value as a tensor of this dtype holds it. A position must fit without rounding."""
        if not getattr(value, "free_symbols", None):
            number = (int if value.is_Integer else float)(value) if isinstance(value, sympy.Basic) else value
            with fakes.untraced():
                return _tensor(number, torch.float64 if type(number) is float else torch.int64).to(dtype).item()
        if dtype == torch.bool:
            return self._compare("ne", value)
        most = int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
        if not (self._is_natural(most - value) and self._is_natural(value + most * dtype.is_signed)):
            raise NotKnown("has positions that their dtype may not hold")
        return value

    def _element(self, node: fx.Node, index: Index) -> Any:
        if node.op == "get_attr" and not index and type(attribute(node)) is torch.Tensor and _is_literal(node):
            with fakes.untraced():
                return attribute(node).item()
        if node.op != "call_function":
            raise NotKnown("depends on an input or a buffer, whose values may be any")
        if (base := layout.base_of(node)) is not None:
            return self.broadcast(base, self._in_base(node, shape_of(base), index))
        if (source := seen_through(node)) is not None:
            return self.broadcast(source, index)
        if traits.is_aten(node.target) and not effects.has_effect(node):
            name, given = op_name(node).removeprefix("aten::").partition(".")[0], arguments(node)
            if (fill := _FILLED.get(name.removeprefix("new_").removesuffix("_like"))) is not None:
                return self.broadcast(given.get(fill, fill), index)
            if (follow := getattr(self, f"_op_{name}", None)) is not None:
                return follow(node, given, index)
            if is_pointwise(node.target):
                return self._pointwise(node, name, index)
        raise _not_followed(node)

    def _in_base(self, view: fx.Node, shape: Sequence[fakes.Size], index: Index) -> Index:
        if view.target is traits.aten.expand.default:
            return index
        if view.target in traits.PERMUTES:
            order = layout.order_of(view, len(shape))
            return tuple(index[order.index(dim)] for dim in range(len(shape)))
        if view.target in traits.RESHAPES:  # Only the last dimensions that it leaves as they are keep their index.
            left = [(size, at) for size, at in zip(shape_of(view), index, strict=True) if size != 1]
            found = []
            for size in reversed(shape):
                if size != 1 and not (left and left[-1][0] == size):
                    left.clear()
                found.append(left.pop()[1] if left and size != 1 else self.anywhere(size))
            return tuple(reversed(found))
        dim, start, step = layout.bounds(view)
        dim, is_slice = dim % len(shape), len(index) == len(shape)
        start = start + shape[dim] if self._compare("lt", start) else start
        start = 0 if self._compare("lt", start) else start
        return (*index[:dim], start + step * index[dim] if is_slice else start, *index[dim + is_slice :])

    def _pointwise(self, node: fx.Node, name: str, index: Index) -> Any:
        values = {source: self.broadcast(source, index) for source in node.all_input_nodes}
        if not any(isinstance(value, sympy.Basic) for value in values.values()):
            with fakes.untraced():
                real = {source: _like(value_of(source), value) for source, value in values.items()}
                return evaluate(node, real).item()
        operands = [self.broadcast(operand, index) for operand in arguments(node).values()]
        if all(getattr(operand, "is_integer", None) is True or type(operand) in (int, bool) for operand in operands):
            operands = [int(operand) if type(operand) is bool else operand for operand in operands]
            if name in _LINEAR:
                return sympy.expand(_LINEAR[name](*operands))
            if name in _COMPARISONS:
                return self._compare(name, operands[0] - operands[1])
        raise _not_followed(node)

    def _op_arange(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        start, step = self.broadcast(given.get("start", 0), ()), self.broadcast(given.get("step", 1), ())
        if not sympy.sympify(start + step).is_integer:
            raise _not_followed(node)
        return start + step * index[0]

    def _op_tril(self, node: fx.Node, given: dict[str, Any], index: Index, kept: str = "le") -> Any:
        is_kept = self._compare(kept, index[-1] - index[-2] - self.broadcast(given["diagonal"], ()))
        return self.broadcast(given["self"], index) if is_kept else 0

    def _op_triu(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        return self._op_tril(node, given, index, "ge")

    def _op_copy(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        return self.broadcast(given["src"], index)

    def _op_slice_scatter(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        if shape_of(given["src"]) != shape_of(node):
            raise _not_followed(node)
        return self.broadcast(given["src"], index)

    def _op_repeat(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        sizes = zip(reversed(shape_of(given["self"])), reversed(shape_of(node)), reversed(index), strict=False)
        own = [at if size == whole else self.anywhere(size) for size, whole, at in sizes]
        return self.broadcast(given["self"], tuple(reversed(own)))

    def _op_index(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        indices, rank = given["indices"], len(shape_of(given["self"]))
        if len(indices) != rank or any(at is None or value_of(at).dtype != torch.int64 for at in indices):
            raise _not_followed(node)
        own = tuple(self.broadcast(at, index) for at in indices)
        if not all(map(self._is_natural, own)):
            raise _not_followed(node)
        return self.broadcast(given["self"], own)

    def _op_cumsum(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        dim = given["dim"] % max(len(index), 1)
        term = index and self.broadcast(given["self"], _with(index, dim, self.anywhere(shape_of(node)[dim])))
        if type(term) not in (int, bool):
            raise _not_followed(node)
        return int(term) * (index[dim] + 1)  # type: ignore[arg-type]

    def _op_cat(self, node: fx.Node, given: dict[str, Any], index: Index) -> Any:
        """Follow the parts where one formula gives them all, as when `diff` puts a position before the others."""
        dim, start, at = given["dim"] % len(index), 0, sympy.Dummy(integer=True)
        parts = []
        for part in [part for part in given["tensors"] if 0 not in shape_of(part)]:
            size = shape_of(part)[dim]
            own = self.anywhere(size)
            parts.append((start, size, _substituted(self.broadcast(part, _with(index, dim, own)), own, at - start)))
            start += size
        formula = next((value for _, size, value in parts if size != 1), parts[0][2])
        for start, size, value in parts:
            if value != (_substituted(formula, at, start) if size == 1 else formula):
                raise _not_followed(node)
        return _substituted(formula, at, index[dim])

    def _compare(self, name: str, difference: Any) -> bool:
        """Decide the comparison of a whole number with 0, if it comes out the same for each sign that it may have."""
        ruled_out = {
            -1: self._is_natural(difference),
            0: self._is_natural(difference - 1) or self._is_natural(-difference - 1),
            1: self._is_natural(-difference),
        }
        answers = {getattr(operator, name)(sign, 0) for sign, is_out in ruled_out.items() if not is_out}
        if len(answers) != 1:
            raise NotKnown("compares positions in another way than `key <= query`, as for a window or a KV cache")
        return answers.pop()

    def _is_natural(self, value: Any) -> bool:
        """Return whether a value is sure to be 0 or more. Each symbol in turn is put at the bound that lowers it."""
        value = sympy.expand(value)
        while symbols := value.free_symbols:
            symbol = next((known for known in reversed(self._bounds) if known in symbols), None) or min(
                symbols, key=str
            )
            slope = value.coeff(symbol)
            if not slope.is_Integer or symbol in sympy.expand(value - slope * symbol).free_symbols:
                return False
            if (bounds := self._bounds.get(symbol) or self._range_of(symbol)) is None:
                return False
            value = sympy.expand(value.xreplace({symbol: sympy.sympify(bounds[bool(slope < 0)])}))
        return bool(value >= 0)

    def _range_of(self, size: sympy.Symbol) -> tuple[Any, Any] | None:
        known = self._sizes.get(size)
        if known is None or not known.lower.is_Integer:
            return None
        return known.lower, known.upper if known.upper.is_Integer and known.upper < _LONGEST else _LONGEST


def _not_followed(node: fx.Node) -> NotKnown:
    return NotKnown(f"is built with {op_name(node)}, which cannot be followed there")


def _is_literal(constant: fx.Node) -> bool:
    """Return whether the program spelled a tensor out. Any other attribute may be a buffer."""
    return all(user.target is traits.aten.lift_fresh_copy.default for user in constant.users)


def _with(index: Index, dim: int, at: Any) -> Index:
    return (*index[:dim], at, *index[dim + 1 :])


def _substituted(formula: Any, symbol: sympy.Symbol, value: Any) -> Any:
    return sympy.expand(formula.xreplace({symbol: value})) if isinstance(formula, sympy.Basic) else formula


def _tensor(number: Any, dtype: torch.dtype, rank: int = 0) -> torch.Tensor:
    return torch.full([1] * rank, number, dtype=dtype, device="cpu")


def _like(fake: Any, number: Any) -> Any:
    """Return one element as a tensor that promotes as `fake` does."""
    return _tensor(number, fake.dtype, fake.dim()) if isinstance(fake, torch.Tensor) else number
