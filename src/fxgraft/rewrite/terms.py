"""A graph as the matcher sees it: computations (`Term`) that read one another through views and casts (`Ref`)."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx

from fxgraft.graph import layout
from fxgraft.graph.layout import IndexMap
from fxgraft.graph.traits import aten
from fxgraft.graph.values import sizes, value_of

_COPIES = (aten.clone.default, aten.lift_fresh_copy.default)
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)


@dataclass(eq=False)
class Form:
    """A form is one way to read a node as an op on operands. An operand is a `Ref`, a number or None."""

    kind: str
    style: Literal["pointwise", "reduction", "matmul", "other"]
    operands: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    commutes: bool = False

    def orders(self) -> tuple[tuple[Any, ...], ...]:
        return (self.operands, self.operands[::-1]) if self.commutes else (self.operands,)


@dataclass(eq=False)
class Term:
    """A term is what a node computes. A pattern is read in its first form, and a site may be read in any."""

    node: fx.Node
    forms: list[Form] | None = None


class Ref:
    """A ref is a term's value as a node has it, after any views, copies and casts.

    A value that exists only inside a fused op, such as the product in `addmm`, has no node.
    """

    def __init__(self, node: fx.Node | None, term: Term, value: Any, parent: Ref | None = None) -> None:
        self.node, self.term, self.value, self.parent = node, term, value, parent

    @functools.cached_property
    def shape(self) -> tuple[Any, ...]:
        return sizes(self.value.shape) if isinstance(self.value, torch.Tensor) else ()

    @functools.cached_property
    def layout(self) -> IndexMap:
        if self.parent is None:
            return layout.whole(self.shape)
        if self.node is None or layout.base_of(self.node) is None:
            return self.parent.layout
        return layout.follow(self.parent.layout, self.node)

    @functools.cached_property
    def roundings(self) -> tuple[torch.dtype, ...]:
        """Return the casts on the way that may have changed a value."""
        if self.parent is None:
            return ()
        before = self.parent.roundings
        narrowest = before[-1] if before else self.chain()[-1].value.dtype
        return before if holds(self.value.dtype, narrowest) else (*before, self.value.dtype)

    @property
    def dtype(self) -> torch.dtype | None:
        return self.value.dtype if isinstance(self.value, torch.Tensor) else None

    def chain(self) -> list[Ref]:
        """Return this ref, and each that it was made from, back to the term's own."""
        found = [self]
        while found[-1].parent is not None:
            found.append(found[-1].parent)
        return found


@functools.cache
def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Return whether `wide` has every value of `narrow`."""
    if wide == narrow or narrow == torch.bool:
        return True
    if wide == torch.bool or wide.is_complex or narrow.is_complex:
        return False
    if wide.is_floating_point and narrow.is_floating_point:
        outer, inner = torch.finfo(wide), torch.finfo(narrow)
        return outer.eps <= inner.eps and outer.max >= inner.max and outer.tiny <= inner.tiny
    if narrow.is_floating_point:
        return False
    whole = torch.iinfo(narrow)
    if wide.is_floating_point:
        return max(whole.max, -whole.min) <= 2 / torch.finfo(wide).eps
    return torch.iinfo(wide).min <= whole.min and torch.iinfo(wide).max >= whole.max


def seen_through(node: fx.Node) -> fx.Node | None:
    """Return the tensor that `node` is a view, a copy or a cast of."""
    if node.op != "call_function":
        return None
    source: Any = node.args[0] if node.target in _COPIES or node.target in _CASTS else layout.base_of(node)
    if source is None:
        return None
    before, after = value_of(source), value_of(node)
    if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
        return None
    return source if before.device == after.device and before.layout == after.layout == torch.strided else None


def looks_at(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the views, copies and casts made straight from `node`."""
    for user in node.users:
        if seen_through(user) is node:
            yield user
        elif isinstance(value_of(user), (list, tuple)):
            yield from (part for part in user.users if seen_through(part) is node)
