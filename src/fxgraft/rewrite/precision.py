"""The dtypes of a site whose pattern allows any rounding, and the arguments that keep its replacement as precise.

A replacement sees only its arguments. It may round to their dtypes, and is expected to compute half precision in
float32. So an argument is widened where the site never rounds that coarsely, or where the site computes in float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft.graph import op_name
from fxgraft.graph.values import dtype_name, tensors_in, value_of
from fxgraft.rewrite.compare import Miss
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.numbers import number_in
from fxgraft.rewrite.search import Candidate
from fxgraft.rewrite.terms import Ref, Term, holds, looks_at


@dataclass(frozen=True)
class Precision:
    """This says what a site demands of its replacement's arguments. By default that is nothing."""

    rounds_to: frozenset[torch.dtype] = frozenset()
    in_float64: bool = False

    @staticmethod
    def of(candidate: Candidate, index: GraphIndex) -> Precision:
        made = frozenset(dtype for dtype in dtypes_made(candidate, index) if dtype and dtype.is_floating_point)
        return Precision(made, any(torch.float64 in _dtypes(pairing.theirs) for pairing in candidate.pairings))

    def widens(self, args: Sequence[Any]) -> bool:
        return any(map(self._wider_dtype, args))

    def widen(self, args: Sequence[Any]) -> list[Any]:
        return [arg.to(dtype) if (dtype := self._wider_dtype(arg)) else arg for arg in args]

    def _wider_dtype(self, arg: Any) -> torch.dtype | None:
        if not self.rounds_to or not isinstance(arg, torch.Tensor) or not arg.is_floating_point():
            return None
        if not self.in_float64 and any(holds(arg.dtype, dtype) for dtype in self.rounds_to):
            return None
        wider = torch.float64 if self.in_float64 else torch.float32
        return None if holds(arg.dtype, wider) else wider


def dtypes_made(candidate: Candidate, index: GraphIndex) -> set[torch.dtype | None]:
    """Return the dtypes that the site computes in or rounds to."""
    parameters = {id(use.theirs) for use in candidate.uses}
    operands = (operand for pairing in candidate.pairings for operand in pairing.operands)
    refs = [ref for ref in operands if isinstance(ref, Ref) and id(ref) not in parameters and number_in(ref) is None]
    ends = [pairing.theirs.node for pairing in candidate.pairings]
    for node in ends:
        if len(node.users) == 1:
            ends.extend(looks_at(node))
    return {step.dtype for ref in refs for step in ref.chain()} | {index.ref(node).dtype for node in ends}


def check_real(candidate: Candidate) -> None:
    """Raise `Miss` if the site computes in integers or complex numbers where its spelling has floating point."""
    for pairing in candidate.pairings:
        for own, theirs in zip(_dtypes(pairing.own), _dtypes(pairing.theirs), strict=False):
            if own.is_floating_point and not theirs.is_floating_point:
                node = pairing.theirs.node
                reason = f"its {op_name(node)} is in {dtype_name(theirs)}, and the pattern is for real floating point"
                raise Miss(node, reason, Miss.DECLINED)


def _dtypes(term: Term) -> list[torch.dtype]:
    return [tensor.dtype for tensor in tensors_in(value_of(term.node))]
