"""Which values a candidate's parameters may stand for.

A parameter reaches its ops through views and casts, and may be any value on that way: the weight or its transpose,
`x` or `x.float()`. These are guesses, likeliest first. The exact comparison decides.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import layout, traits
from fxgraft.graph.traits import aten
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.numbers import is_float_input
from fxgraft.rewrite.precision import dtypes_made
from fxgraft.rewrite.search import Candidate, Use
from fxgraft.rewrite.skeleton import Skeleton, read_slot
from fxgraft.rewrite.terms import Ref, holds

_GUESSES = 16


def captured_numbers(skeleton: Skeleton, candidate: Candidate) -> tuple[dict[int, Any], list[torch.SymFloat]] | None:
    """Return the number for each number parameter, and the open floats among them; None if one has no number."""
    numbers, floats = {}, []
    for position, capture in skeleton.captures.items():
        pairing = candidate.pairing(capture.term)
        number = pairing and read_slot(pairing.form, pairing.operands, capture.slot)
        if number is None:
            return None
        if is_float_input(number):
            floats.append(number)
        if is_float_input(number) or not fakes.symbols_in(number):
            number = fakes.hint(number)
            number = capture.undo(number) if capture.undo else number
            if isinstance(skeleton.example[position], float) and type(number) is not int:
                number = float(number)
        numbers[position] = number
    return numbers, floats


def guesses(candidate: Candidate, index: GraphIndex) -> Iterator[dict[int, Ref]]:
    """Yield a value for each tensor parameter."""
    uses: dict[int, list[Use]] = {}
    for use in candidate.uses:
        uses.setdefault(use.parameter, []).append(use)
    rounded_to = dtypes_made(candidate, index)
    options = [_options(own_uses, candidate, rounded_to) for own_uses in uses.values()]
    for choice in itertools.islice(_cheapest_first([[cost for cost, _ in refs] for refs in options]), _GUESSES):
        yield {position: refs[chosen][1] for position, refs, chosen in zip(uses, options, choice, strict=True)}


def _options(uses: Sequence[Use], candidate: Candidate, rounded_to: set[Any]) -> list[tuple[float, Ref]]:
    if len(uses) == 1 and uses[0].theirs.parent is None:
        return [(0, uses[0].theirs)]
    costs: dict[Ref, float] = {}
    for use in uses:
        readers = (pairing for pairing in candidate.pairings if any(ref is use.theirs for ref in pairing.operands))
        call = _call_of(next(readers).theirs.node)
        expected = sum(map(_moves_elements, use.own.chain()))
        moves, casts = 0, 0.0
        for distance, ref in enumerate(use.theirs.chain()):
            inside_a_call = ref.parent is not None and call is not None and _call_of(ref.node) == call
            shared = all(any(_is_twin(ref, link) for link in other.theirs.chain()) for other in uses)
            cost = 4 * abs(moves - expected) + casts + inside_a_call + 2 * (not shared) + distance / 100
            costs[ref] = min(cost, costs.get(ref, cost))
            moves += _moves_elements(ref)
            if ref.parent is not None and ref.parent.dtype != ref.dtype:
                # The value before it was widened is the better input, if the site goes back to that precision.
                casts += -1.5 if holds(ref.dtype, ref.parent.dtype) and ref.parent.dtype in rounded_to else 1.5
    return sorted(((cost, ref) for ref, cost in costs.items()), key=lambda option: option[0])


def _is_twin(first: Ref, second: Ref) -> bool:
    """Return whether two refs are one, or equal casts of one value, as autocast makes for each reader."""
    is_cast = first.parent is not None and first.parent.dtype != first.dtype
    return first is second or (is_cast and first.parent is second.parent and first.dtype == second.dtype)


def _moves_elements(ref: Ref) -> bool:
    node = ref.node
    if ref.parent is None or node is None or layout.base_of(node) is None or node.target in traits.RESHAPES:
        return False
    if node.target is aten.expand.default:
        return ref.layout != ref.parent.layout and not _feeds_a_product(node)
    return node.target in traits.PERMUTES or ref.layout != ref.parent.layout


def _feeds_a_product(node: fx.Node) -> bool:
    """Return whether an `expand` is the one that `matmul` puts before its `bmm`."""
    same_call = [user for user in node.users if _call_of(node) is not None and _call_of(user) == _call_of(node)]
    return any(user.target is aten.bmm.default or _feeds_a_product(user) for user in same_call)


def _call_of(node: fx.Node | None) -> Any:
    """Return something that the nodes lowered from one call in the user's code have in common."""
    meta = node.meta if node is not None else {}
    return meta["from_node"][0].name if meta.get("from_node") else meta.get("torch_fn")


def _cheapest_first(costs: Sequence[Sequence[float]]) -> Iterator[tuple[int, ...]]:
    """Yield an index into each sorted list of costs, in order of their sum."""
    start = (0,) * len(costs)
    heap, seen = [(0.0, start)], {start}
    while heap:
        total, choice = heapq.heappop(heap)
        yield choice
        for place, index in enumerate(choice):
            following = (*choice[:place], index + 1, *choice[place + 1 :])
            if index + 1 < len(costs[place]) and following not in seen:
                seen.add(following)
                heapq.heappush(heap, (total + costs[place][index + 1] - costs[place][index], following))
