"""A spelling traced on its example: the ops to look for, with no regard to shapes, views or casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.graph import edit
from fxgraft.lower.tracing import Dialect, Trace, trace
from fxgraft.rewrite.forms import EMPTY, ITEM
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.numbers import NUMBERS, number_in, same_number
from fxgraft.rewrite.terms import Form, Ref, Term

Slot = tuple[Any, ...]
"""A place for a number in a form: `("operand", 1)`, `("option", "dim", 0)` or `("size", 0, -1)`."""


class Malformed(ValueError):
    """A pattern is malformed. The message says how, and is to follow the pattern's name."""


@dataclass(frozen=True)
class Capture:
    """A capture says where a number parameter shows in the graph, and how to get it back from the constant there."""

    term: Term
    slot: Slot
    undo: Callable[[Any], Any] | None = None


class Skeleton:
    def __init__(
        self, function: Callable[..., Any], names: Sequence[str], example: Sequence[Any], dialect: Dialect
    ) -> None:
        self.function, self.names, self.example, self.dialect = function, names, example, dialect
        self._mode = fakes.new_mode()
        try:
            self.trace = self._trace(example)
        except Exception as error:
            raise Malformed(f"does not run on its example: {headline(error)}") from error
        self.index = GraphIndex(self.trace.module.graph)
        terms = (self.index.ref(node).term for node in self.trace.placeholders)
        self.parameters = dict(zip(terms, self.trace.inputs, strict=True))
        self.roots = self._roots()
        self.size = len({term for root in self.roots.values() for term in self.below(root)} - self.parameters.keys())
        for term, position in self.parameters.items():
            if not any(term in self.below(root) for root in self.roots.values()):
                raise Malformed(f"does not use its parameter {names[position]!r}")
        self.captures = {i: self._capture(i) for i, arg in enumerate(example) if isinstance(arg, NUMBERS)}

    def form(self, term: Term) -> Form:
        return self.index.forms(term)[0]

    def below(self, term: Term) -> dict[Term, int]:
        """Return the term and all that it is computed from, each with its distance, nearest first."""
        found = {term: 0}
        queue = [term]
        for reached in queue:
            for operand in self.index.operands(reached):
                if isinstance(operand, Ref) and operand.term not in found:
                    found[operand.term] = found[reached] + 1
                    queue.append(operand.term)
        return found

    def _trace(self, example: Sequence[Any]) -> Trace:
        args = [fakes.fresh(arg, self._mode) for arg in example]
        return trace_pattern(self.function, args, self._mode, self.dialect)

    def _roots(self) -> dict[int, Term]:
        """Return by position the outputs that no other is computed from. Each shares a value with earlier ones."""
        if not all(isinstance(output, fx.Node) for output in self.trace.outputs):
            raise Malformed("returns something that is not a tensor")
        terms: dict[int, Term] = {}
        for position, node in enumerate(self.trace.outputs):
            term = producer(self.index, self.index.ref(node).term)
            if self.index.forms(term) and self.form(term).kind != EMPTY and term not in terms.values():
                terms[position] = term
        left = {i: a for i, a in terms.items() if not any(a is not b and a in self.below(b) for b in terms.values())}
        if not left:
            raise Malformed("is empty: it computes nothing but views, copies and casts of its parameters")
        roots = dict([left.popitem()])
        while left:
            known = {term for root in roots.values() for term in self.below(root)}
            joined = next((i for i, term in left.items() if known & self.below(term).keys()), None)
            if joined is None:
                raise Malformed("has outputs that share no value: write a rule for each")
            roots[joined] = left.pop(joined)
        return roots

    def _capture(self, position: int) -> Capture:
        """Trace again with other numbers, and see which constant follows."""
        value = self.example[position]
        own = self._constants(self.trace, self.index)
        seen = [(value, own)]
        for other in _other_values(value):
            try:
                traced = self._trace([*self.example[:position], other, *self.example[position + 1 :]])
            except Exception:  # Not every number is a valid dimension or size.
                continue
            constants = self._constants(traced, GraphIndex(traced.module.graph))
            seen.append((other, constants))
            for key, (term, constant) in own.items():
                if key in constants and _is(constant, value) and _is(constants[key][1], other):
                    return Capture(term, key[1])
        for key, (term, _) in own.items():
            points = [(given, constants[key][1]) for given, constants in seen if key in constants]
            if isinstance(value, float) and len(points) > 2 and (undo := _inverse(points)):
                return Capture(term, key[1], undo)
        raise Malformed(
            f"does not use its parameter {self.names[position]!r} as a constant that a graph would show: "
            "pass the number to an op as it is, or write it into the pattern"
        )

    @staticmethod
    def _constants(traced: Trace, index: GraphIndex) -> dict[tuple[int, Slot], tuple[Term, Any]]:
        terms = [ref.term for ref in map(index.ref, traced.module.graph.nodes) if ref.parent is None]
        for term in terms:
            terms.extend(ref.term for ref in index.operands(term) if isinstance(ref, Ref) and ref.node is None)
        found = {
            (position, slot): (term, read_slot(form, form.operands, slot))
            for position, term in enumerate(terms)
            for form in index.forms(term)[:1]
            if form.operands  # A constant tensor counts where it is an operand.
            for slot in _slots(form)
        }
        return dict(sorted(found.items(), key=lambda item: item[0][1][0] == "size"))


def trace_pattern(
    function: Callable[..., Any], args: Sequence[Any], mode: fakes.FakeTensorMode, dialect: Dialect
) -> Trace:
    """Trace a pattern. An expression that it writes twice is one value, whether a site has it once or twice."""
    traced = trace(function, args, mode, dialect)
    edit.merge_repeats(traced.module.graph)
    return traced


def producer(index: GraphIndex, term: Term) -> Term:
    """Return the term itself, or the op whose result it picks out."""
    while (forms := index.forms(term)) and forms[0].kind == ITEM:
        term = forms[0].operands[0].term
    return term


def read_slot(form: Form, operands: Sequence[Any], slot: Slot) -> Any:
    """Return the number at a slot, or None."""
    try:
        if slot[0] == "operand":
            return number_in(operands[slot[1]])
        if slot[0] == "size":
            return operands[slot[1]].value.shape[slot[2]]
        option = form.options[slot[1]]
        return number_in(option[slot[2]] if len(slot) > 2 else option)
    except (LookupError, TypeError):
        return None


def _slots(form: Form) -> Iterator[Slot]:
    for position, operand in enumerate(form.operands):
        yield "operand", position
        if isinstance(operand, Ref) and isinstance(operand.value, torch.Tensor):
            yield from (("size", position, dim) for dim in range(-1, -operand.value.dim() - 1, -1))
    for name, option in form.options.items():
        yield from (("option", name, i) for i in range(len(option))) if isinstance(option, list) else [("option", name)]


def _is(constant: Any, number: Any) -> bool:
    return isinstance(constant, NUMBERS) and same_number(constant, number, torch.float32)


def _other_values(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [other for other in (0.375, 0.8125, 0.1875) if other != value]
    return [other for other in dict.fromkeys((value + 1, value - 1, value * 2, value // 2)) if other != value]


def _inverse(points: list[tuple[float, Any]]) -> Callable[[float], float] | None:
    """Return the inverse of a constant that is `a * number ** p + b`, with `p` one of a few simple powers."""
    if not all(isinstance(constant, (int, float)) for _, constant in points):
        return None
    for power in (1, -1, 2, 0.5, -0.5):
        (x0, y0), (x1, y1), *rest = [(x**power, y) for x, y in reversed(points) if x > 0 or power == 1]
        slope = (y1 - y0) / (x1 - x0)
        shift = round(y0 - slope * x0, 12)
        if slope and all(abs(slope * x + shift - y) <= 1e-9 * abs(y) for x, y in rest):
            return functools.partial(_undo, slope, shift, power)
    return None


def _undo(slope: float, shift: float, power: float, constant: float) -> float:
    raised = (constant - shift) / slope
    if power != 1 and raised <= 0:
        return 1.0  # No number gives this constant, as the exact comparison will find.
    return float(f"{raised ** (1 / power):.14g}")
