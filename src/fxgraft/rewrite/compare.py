"""The exact comparison of a site with its pattern, traced on the site's own inputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import layout
from fxgraft.graph.identity import tensor_digest
from fxgraft.graph.layout import IndexMap
from fxgraft.graph.symbols import always_equal
from fxgraft.graph.values import attribute, describe, dtype_name, sizes, value_of
from fxgraft.rewrite.forms import ITEM
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.numbers import NUMBERS, is_float_input, number_in, same_number
from fxgraft.rewrite.terms import Form, Ref, Term


class Miss(Exception):
    """A miss says why a candidate is no site. `progress` says how near it came."""

    DIFFERS, UNSOUND, DECLINED = 0, 1000, 2000

    def __init__(self, node: fx.Node, reason: str, progress: int = UNSOUND) -> None:
        super().__init__(reason)
        self.node, self.reason, self.progress = node, reason, progress


class Comparison:
    """This pairs the pattern's terms with the site's, and raises `Miss` at the first difference."""

    def __init__(self, own: GraphIndex, theirs: GraphIndex, any_rounding: bool) -> None:
        self._own, self._theirs, self.any_rounding = own, theirs, any_rounding
        self.pairs: list[tuple[Term, Term]] = []
        self.reads: list[Ref] = []
        """Each operand of the site's terms that is not a constant."""
        self.floats: list[torch.SymFloat] = []
        """The open floats that were taken to have their present value."""

    def terms(self, own: Term, theirs: Term) -> None:
        if (own, theirs) in self.pairs:
            return
        if own.node.op == "get_attr":
            return self._tensor_constants(own.node, theirs.node)
        wanted = self._own.forms(own)[0]
        misses = []
        marks = [(record, len(record)) for record in (self.pairs, self.reads, self.floats)]
        for form in self._theirs.forms(theirs):
            is_alike = form.kind == wanted.kind and len(form.operands) == len(wanted.operands)
            for operands in form.orders() if is_alike else ():
                try:
                    self.pairs.append((own, theirs))
                    return self._forms(wanted, form, operands, own.node, theirs.node)
                except Miss as miss:
                    misses.append(miss)
                    for record, length in marks:
                        del record[length:]
        if not misses:
            found = next((form.kind for form in self._theirs.forms(theirs)), "an input")
            raise self._miss(theirs.node, f"it has {found} where the pattern has {wanted.kind}", bonus=0)
        raise max(misses, key=lambda miss: miss.progress)

    def same_value(self, own: Ref, theirs: Ref) -> bool:
        """Return whether two refs to paired terms hold the same elements."""
        same = own.layout == theirs.layout or _both_whole(own, theirs)
        return same and self._roundings(own) == self._roundings(theirs)

    def _forms(self, own: Form, theirs: Form, operands: Sequence[Any], own_node: fx.Node, node: fx.Node) -> None:
        op = own.kind.removeprefix("aten::").lstrip("_")
        dtype = getattr(value_of(node), "dtype", None)
        for mine, other in zip(own.operands, operands, strict=True):
            self._operand(mine, other, op, node, dtype)
        self._options(own, theirs, op, node, dtype)
        self._results(own, value_of(own_node), value_of(node), op, node)
        for position, (mine, other) in enumerate(zip(own.operands, operands, strict=True)):
            if isinstance(mine, Ref) and own.kind != ITEM and not self._is_constant(mine):
                if _seen(own, position, mine) != _seen(theirs, position, other):
                    raise self._miss(node, _reads_otherwise(op, mine, other))
                self._precision(own, mine, other, op, node, dtype)

    def _is_constant(self, own: Any) -> bool:
        return not self._is_parameter(own) and number_in(own) is not None

    def _is_parameter(self, own: Any) -> bool:
        return isinstance(own, Ref) and own.term.node.graph is not self._own.graph

    def _operand(self, own: Any, theirs: Any, op: str, node: fx.Node, dtype: torch.dtype | None) -> None:
        if self._is_constant(own) and number_in(theirs) is not None:
            if not self._same(number_in(own), number_in(theirs), dtype):
                mine, other = _show(number_in(own)), _show(number_in(theirs))
                raise self._miss(node, f"the {op} has the constant {other}, the pattern's has {mine}")
        elif not isinstance(own, Ref) or not isinstance(theirs, Ref):
            if isinstance(own, Ref) or isinstance(theirs, Ref) or not self._same(own, theirs, dtype):
                raise self._miss(node, f"the {op} takes {_show(theirs)}, the pattern's takes {_show(own)}", bonus=0)
        elif self._is_parameter(own):
            if own.term is not theirs.term:
                raise self._miss(node, f"the {op} reads another value than the pattern's", bonus=0)
            self.reads.append(theirs)
        else:
            self.terms(own.term, theirs.term)
            self.reads.append(theirs)

    def _options(self, own: Form, theirs: Form, op: str, node: fx.Node, dtype: torch.dtype | None) -> None:
        for name in dict.fromkeys([*own.options, *theirs.options]):
            mine, other = own.options.get(name), theirs.options.get(name)
            if name == _dim_option(own) and own.kind.startswith("aten::") and own.operands:
                if _extent(own) != _extent(theirs):
                    over = [_dims(form) for form in (theirs, own)]
                    if over[0] == over[1]:
                        over = [f"{_dims(form)} of {describe(form.operands[0].value)}" for form in (theirs, own)]
                    raise self._miss(node, f"the {op} is over {over[0]}, the pattern's is over {over[1]}")
            elif not self._same(mine, other, dtype):
                raise self._miss(node, f"the {op} has {name}={_show(other)}, the pattern's has {name}={_show(mine)}")

    def _results(self, form: Form, own: Any, theirs: Any, op: str, node: fx.Node) -> None:
        for mine, other in zip(fakes.tree_leaves(own), fakes.tree_leaves(theirs), strict=False):
            if not isinstance(mine, torch.Tensor) or not isinstance(other, torch.Tensor):
                continue
            if not self._same_dtype(mine.dtype, other.dtype):
                found, wanted = dtype_name(other.dtype), dtype_name(mine.dtype)
                raise self._miss(node, f"the {op} is in {found}, the pattern's is in {wanted}")
            # Equal operands give equal results; an op with none has only its result to tell by.
            elements = [layout.numel(sizes(tensor.shape)) for tensor in (mine, other)]
            if mine.device != other.device or (not form.operands and elements[0] != elements[1]):
                raise self._miss(node, f"the {op} gives {describe(other)}, the pattern's gives {describe(mine)}")

    def _precision(self, form: Form, own: Ref, theirs: Ref, op: str, node: fx.Node, dtype: torch.dtype | None) -> None:
        if self._roundings(own) != self._roundings(theirs):
            mine, other = (" and ".join(map(dtype_name, ref.roundings)) or "nothing" for ref in (own, theirs))
            raise self._miss(node, f"the {op} reads a value cast to {other}, the pattern's reads one cast to {mine}")
        # An op that promotes its operands to the type of its result does not care who widened them.
        # Any other may, and `rms_norm` takes another default `eps` in float64.
        is_double = [ref.dtype == torch.float64 for ref in (own, theirs)]
        same = self._same_dtype(own.dtype, theirs.dtype) and is_double[0] == is_double[1]
        if (form.style == "other" or dtype == torch.bool) and not same:
            found, wanted = dtype_name(theirs.dtype), dtype_name(own.dtype)
            raise self._miss(node, f"the {op} reads {found}, the pattern's reads {wanted}")

    def _roundings(self, ref: Ref) -> tuple[torch.dtype, ...]:
        return tuple(dtype for dtype in ref.roundings if not (self.any_rounding and dtype.is_floating_point))

    def _same_dtype(self, own: Any, theirs: Any) -> bool:
        return own == theirs or (self.any_rounding and own.is_floating_point and theirs.is_floating_point)

    def _same(self, own: Any, theirs: Any, dtype: torch.dtype | None) -> bool:
        if isinstance(own, list) and isinstance(theirs, list):
            return len(own) == len(theirs) and all(self._same(a, b, dtype) for a, b in zip(own, theirs, strict=True))
        if not isinstance(own, NUMBERS) or not isinstance(theirs, NUMBERS):
            return type(own) is type(theirs) and own == theirs
        if is_float_input(theirs):
            self.floats.append(theirs)  # type: ignore[arg-type]
            theirs = fakes.hint(theirs)
        return same_number(own, theirs, dtype)

    def _tensor_constants(self, own: fx.Node, theirs: fx.Node) -> None:
        def content(node: fx.Node) -> Any:
            value = attribute(node)
            return (value.dtype, value.shape, tensor_digest(value)) if type(value) is torch.Tensor else id(value)

        if theirs.op != "get_attr" or content(own) != content(theirs):
            raise self._miss(theirs, "a constant tensor differs from the pattern's")

    def _miss(self, node: fx.Node, reason: str, bonus: int = 1) -> Miss:
        return Miss(node, reason, Miss.DIFFERS + 2 * (len(self.pairs) + len(self.reads)) + bonus)


def _both_whole(*refs: Ref) -> bool:
    """Return whether both refs have all their elements in order, in shapes that a guard may have made equal."""
    whole = all(isinstance(ref.value, torch.Tensor) and ref.layout == layout.whole(ref.shape) for ref in refs)
    return whole and always_equal(*(ref.value.shape for ref in refs))


def _seen(form: Form, position: int, operand: Ref) -> tuple[IndexMap, Any]:
    """Return the elements that an op reads, and as much of their shape as matters to it."""
    if form.style == "pointwise":
        shapes = [reversed(ref.shape) for ref in (operand, *form.operands) if isinstance(ref, Ref)]
        columns = itertools.zip_longest(*shapes, fillvalue=1)
        # Sizes that are equal by a guard may be written differently, so the operand's own come first.
        result = tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]
        return layout.broadcast(operand.layout, operand.shape, result), None
    if form.style == "reduction":
        return operand.layout, None
    if form.style == "other":
        return operand.layout, operand.shape
    right = form.operands[1]
    one_matrix = right.layout if len(right.shape) == 2 else layout.first_of_batch(right.layout, right.shape)
    if position == 0:
        return operand.layout, operand.shape[-1]
    return (operand.layout, operand.shape) if one_matrix is None else (one_matrix, operand.shape[-2:])


def _dim_option(form: Form) -> str:
    return "dims" if form.kind in ("aten::flip", "aten::roll", "aten::rot90") else "dim"


def _rank(form: Form) -> int:
    """Return how many dimensions the op chooses among."""
    return max(len(form.operands[0].shape) + (form.kind in ("aten::stack", "aten::unsqueeze_copy")), 1)


def _chosen_dims(form: Form) -> list[int]:
    """Return the dimensions that the op works across, counted from the last."""
    rank, given = _rank(form), form.options.get(_dim_option(form))
    if given is None or given == []:
        return list(range(-rank, 0))
    return [fakes.hint(dim) % rank - rank for dim in (given if isinstance(given, list) else [given])]


def _extent(form: Form) -> Any:
    """Return which elements an op works across. For a reduction, that is the same however its input is reshaped."""
    chosen, shape = _chosen_dims(form), form.operands[0].shape
    if form.style != "reduction":
        return chosen, form.options.get(_dim_option(form)) in (None, [])  # With none given, some ops flatten first.
    dims = [(dim - len(shape) in chosen, size) for dim, size in enumerate(shape) if size != 1]
    groups = itertools.groupby(dims, key=lambda dim: dim[0])
    return [(across, layout.numel([size for _, size in group])) for across, group in groups]


def _dims(form: Form) -> str:
    rank = _rank(form)
    names = ["the last dimension" if dim == -1 else f"dimension {dim + rank}" for dim in _chosen_dims(form)]
    return " and ".join(names) if len(names) < max(rank, 2) else "every dimension"


def _reads_otherwise(op: str, own: Ref, theirs: Ref) -> str:
    if own.shape == theirs.shape:
        return f"the {op} reads other elements, or in another order, than the pattern's: a view between differs"
    return f"the {op} reads a view {describe(theirs.value)}, the pattern's reads {describe(own.value)}"


def _show(value: Any) -> str:
    if isinstance(value, Ref):
        return "a tensor"
    return str(fakes.hint(value) if is_float_input(value) else value)
