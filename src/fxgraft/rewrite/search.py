"""The loose search: where a graph has a skeleton's ops, wired the same way."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxgraft.graph import effects
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.numbers import number_in
from fxgraft.rewrite.skeleton import Skeleton
from fxgraft.rewrite.terms import Form, Ref, Term, looks_at, seen_through

_PARTNERS_TRIED = 32


class Pairing(NamedTuple):
    own: Term
    theirs: Term
    form: Form
    operands: Sequence[Any]


class Use(NamedTuple):
    parameter: int
    own: Ref
    theirs: Ref


class Candidate(NamedTuple):
    """A candidate is a skeleton laid over a graph. `flaw` says where it does not fit, if the search allows one."""

    pairings: tuple[Pairing, ...] = ()
    uses: tuple[Use, ...] = ()
    flaw: tuple[fx.Node, str] | None = None

    def pairing(self, own: Term) -> Pairing | None:
        return next((pairing for pairing in self.pairings if pairing.own is own), None)


class Search:
    def __init__(self, skeleton: Skeleton, index: GraphIndex, allow_flaw: bool = False) -> None:
        self._skeleton, self._index, self._allow_flaw = skeleton, index, allow_flaw
        self._first, *self._others = skeleton.roots.values()

    def anchors(self) -> list[fx.Node]:
        """Return the nodes that may be the skeleton's last op."""
        if self._allow_flaw:
            return [node for node in self._index.nodes() if seen_through(node) is None]
        last = self._skeleton.form(self._first)
        terms = [operand.term for operand in last.operands if isinstance(operand, Ref) and number_in(operand) is None]
        computed = [term for term in terms if term.node.op == "call_function"]
        return self._index.readers(last.kind, {self._skeleton.form(term).kind for term in computed})

    def at(self, anchor: fx.Node) -> Iterator[Candidate]:
        for candidate in self._term(self._first, self._index.ref(anchor).term, Candidate()):
            yield from self._roots(self._others, candidate)

    def _roots(self, roots: Sequence[Term], so_far: Candidate) -> Iterator[Candidate]:
        """Find further outputs by walking up from a value that they share with those found."""
        if not roots:
            yield so_far
            return
        known = {pairing.own: pairing.theirs for pairing in so_far.pairings}
        known |= {use.own.term: use.theirs.term for use in so_far.uses}
        below = self._skeleton.below(roots[0]).items()
        shared = [(len(known[term].node.users), depth, known[term]) for term, depth in below if term in known]
        if not shared:
            return
        _, depth, start = min(shared, key=lambda entry: entry[:2])
        reached, level = set(), {start.node}
        for _ in range(depth):
            level = {reader for node in level for reader in readers(node)}
            reached |= level
        anchor = so_far.pairings[0].theirs.node
        reached -= {pairing.theirs.node for pairing in so_far.pairings}
        before = sorted((node for node in reached if node < anchor), reverse=True)
        after = sorted(node for node in reached if node > anchor)
        nearest = (node for pair in itertools.zip_longest(before, after) for node in pair if node is not None)
        for node in itertools.islice(nearest, _PARTNERS_TRIED):
            for candidate in self._term(roots[0], self._index.ref(node).term, so_far):
                yield from self._roots(roots[1:], candidate)

    def _term(self, own: Term, theirs: Term, so_far: Candidate) -> Iterator[Candidate]:
        if any(pairing.own is own and pairing.theirs is theirs for pairing in so_far.pairings):
            yield so_far
            return
        wanted = self._skeleton.form(own)
        for form in self._index.forms(theirs):
            if len(form.operands) != len(wanted.operands):
                continue
            flaw = so_far.flaw
            if form.kind != wanted.kind:
                if flaw or not self._allow_flaw:
                    continue
                flaw = theirs.node, f"it has {form.kind} where the pattern has {wanted.kind}"
            for operands in form.orders():
                paired = Candidate((*so_far.pairings, Pairing(own, theirs, form, operands)), so_far.uses, flaw)
                yield from self._operands(wanted.operands, operands, paired)

    def _operands(self, own: Sequence[Any], theirs: Sequence[Any], so_far: Candidate) -> Iterator[Candidate]:
        if not own:
            yield so_far
            return
        for candidate in self._operand(own[0], theirs[0], so_far):
            yield from self._operands(own[1:], theirs[1:], candidate)

    def _operand(self, own: Any, theirs: Any, so_far: Candidate) -> Iterator[Candidate]:
        if isinstance(own, Ref) and own.term in self._skeleton.parameters:
            yield from self._parameter(own, theirs, so_far)
        elif number_in(own) is not None:
            if number_in(theirs) is not None:
                yield so_far
        elif not isinstance(own, Ref) or not isinstance(theirs, Ref):
            if not isinstance(own, Ref) and not isinstance(theirs, Ref):
                yield so_far
        elif own.term.node.op == "get_attr":
            if theirs.term.node.op == "get_attr":
                yield so_far
        else:
            yield from self._term(own.term, theirs.term, so_far)
            if self._allow_flaw and not so_far.flaw:
                yield from self._past_an_extra_op(own.term, theirs.term, so_far)

    def _parameter(self, own: Ref, theirs: Any, so_far: Candidate) -> Iterator[Candidate]:
        if not isinstance(theirs, Ref) or theirs.node is None:
            return
        position = self._skeleton.parameters[own.term]
        if all(use.theirs.term is theirs.term for use in so_far.uses if use.parameter == position):
            yield so_far._replace(uses=(*so_far.uses, Use(position, own, theirs)))
        elif self._allow_flaw and not so_far.flaw:
            reason = f"it has two different values where the pattern has `{self._skeleton.names[position]}` twice"
            yield so_far._replace(flaw=(so_far.pairings[-1].theirs.node, reason))

    def _past_an_extra_op(self, own: Term, extra: Term, so_far: Candidate) -> Iterator[Candidate]:
        for form in self._index.forms(extra)[:1]:
            reason = f"it has {form.kind} after the {self._skeleton.form(own).kind}, and the pattern has not"
            for operand in form.operands:
                if isinstance(operand, Ref):
                    yield from self._term(own, operand.term, so_far._replace(flaw=(extra.node, reason)))


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the forward computations that read a node, directly or through views and casts."""
    yield from (user for user in effects.forward_users(node) if user.op == "call_function" and not seen_through(user))
    for view in looks_at(node):
        yield from readers(view)
