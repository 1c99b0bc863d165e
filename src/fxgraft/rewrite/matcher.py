"""From a loose candidate to a site that is sound to replace, or to the reason why there is none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.graph import effects, layout, op_name, output
from fxgraft.graph.symbols import GuardNeeded, guards_forbidden
from fxgraft.graph.values import describe, dtype_name, mode_of, signature, value_of
from fxgraft.lower.tracing import Dialect, Trace, trace
from fxgraft.rewrite import bindings, fitting, own_backward, soundness
from fxgraft.rewrite.compare import Comparison, Miss
from fxgraft.rewrite.forms import ITEM
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import NoSite, RuleParts, Spelling, by_position
from fxgraft.rewrite.precision import Precision, check_real
from fxgraft.rewrite.search import Candidate
from fxgraft.rewrite.site import Site, SiteOutput
from fxgraft.rewrite.skeleton import Skeleton, producer, trace_pattern
from fxgraft.rewrite.terms import Ref, Term


class Tracer:
    """A tracer traces a function once for each distinct set of arguments in one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.mode = mode_of(graph)
        self._known: dict[Hashable, Any] = {}

    def pattern(self, function: Callable[..., Any], args: Sequence[Any], dialect: Dialect) -> Trace | Exception:
        """Trace a pattern with guards ignored: the model has run these ops already, so any that they need is there."""
        return self._once((function, dialect), function, args, dialect, is_pattern=True)

    def replacement(
        self, key: Hashable, function: Callable[..., Any], args: Sequence[Any], dialect: Dialect
    ) -> Trace | Exception:
        return self._once(key, function, args, dialect, is_pattern=False)

    def _once(self, key: Hashable, function: Any, args: Sequence[Any], dialect: Dialect, is_pattern: bool) -> Any:
        key = key, signature(args)
        if key not in self._known:
            tracer, guards = (trace_pattern, fakes.guards_ignored) if is_pattern else (trace, guards_forbidden)
            try:
                fresh = [fakes.fresh(arg, self.mode, contiguous=is_pattern) for arg in args]
                with guards(self.mode):
                    self._known[key] = tracer(function, fresh, self.mode, dialect)
            except Exception as error:
                self._known[key] = error
        return self._known[key]


class Matcher:
    """A matcher matches one spelling of one rule in one graph."""

    def __init__(
        self,
        rule: RuleParts,
        spelling: Spelling,
        skeleton: Skeleton,
        index: GraphIndex,
        tracer: Tracer,
        dialect: Dialect,
    ) -> None:
        self._rule, self._spelling, self._skeleton = rule, spelling, skeleton
        self._index, self._tracer, self._dialect = index, tracer, dialect
        self._found = spelling
        """The spelling as it holds at the site that is being tried."""

    def site(self, candidate: Candidate) -> Site | Miss | None:
        """Return the candidate's site, or why there is none, or None if it is not even a near miss."""
        captured = bindings.captured_numbers(self._skeleton, candidate)
        if captured is None:
            return None
        numbers, floats = captured
        nearest: Miss | None = None
        for guess in bindings.guesses(candidate, self._index):
            given = {**dict(enumerate(self._skeleton.example)), **numbers, **guess}
            args = [arg.value if isinstance(arg, Ref) else arg for arg in given.values()]
            if self._spelling.applies and not self._spelling.applies(*args):
                continue
            try:
                return self._site(candidate, guess, args, floats)
            except Miss as miss:
                if miss.progress >= Miss.DECLINED:
                    return miss
                if nearest is None or nearest.progress < Miss.UNSOUND <= miss.progress:
                    nearest = miss
        return nearest

    def _site(self, candidate: Candidate, guess: dict[int, Ref], args: list[Any], floats: list[torch.SymFloat]) -> Site:
        anchor = candidate.pairings[0].theirs.node
        pattern = self._tracer.pattern(self._skeleton.function, args, self._skeleton.dialect)
        if isinstance(pattern, Exception):
            raise Miss(anchor, f"the pattern does not run on {_list(args)}: {headline(pattern)}", Miss.DIFFERS)
        if len(pattern.outputs) != len(self._skeleton.trace.outputs):
            raise Miss(anchor, f"the pattern has other outputs on {_list(args)} than on its example", Miss.DIFFERS)
        placeholders = zip(pattern.placeholders, pattern.inputs, strict=True)
        own = GraphIndex(pattern.module.graph, {node: guess[at] for node, at in placeholders if at in guess})
        comparison = Comparison(own, self._index, self._rule.pattern.any_rounding)
        for position, root in self._skeleton.roots.items():
            mine = producer(own, own.ref(pattern.outputs[position]).term)
            if mine.node.graph is not own.graph:
                raise Miss(anchor, f"the pattern computes nothing on {_list(args)}", Miss.DIFFERS)
            comparison.terms(mine, candidate.pairing(root).theirs)  # type: ignore[union-attr]

        if self._rule.pattern.built_in:
            check_real(candidate)
        precision = Precision.of(candidate, self._index) if self._rule.pattern.any_rounding else Precision()
        roots = [candidate.pairing(root).theirs.node for _, root in sorted(self._skeleton.roots.items())]  # type: ignore[union-attr]
        if objection := self._rule.selection.objection(roots[0], (theirs.node for _, theirs in comparison.pairs)):
            raise Miss(roots[0], objection, Miss.DECLINED)
        try:
            self._found = self._rule.pattern.at_site(self._spelling, [guess.get(i, arg) for i, arg in enumerate(args)])
        except NoSite as refusal:
            raise Miss(anchor, str(refusal), Miss.DECLINED) from None
        self._ask_when(anchor, args, precision)
        replacement = self._replacement(anchor, args, pattern, precision)
        may_round = self._rule.built_in or precision.widens(args)
        results = self._results(pattern, replacement, own, comparison, may_round)
        inputs = list(guess.values())
        outputs = [result.node for result in results]
        nodes = _nodes(comparison, inputs, [self._index.ref(node) for node in outputs])
        if not results:
            raise Miss(anchor, "the replacement does not write what the pattern writes")
        if self._rule.pattern.any_rounding:
            soundness.check_precision(nodes, [ref.value for ref in inputs] + [value_of(node) for node in outputs])
        soundness.check_draws(comparison.pairs)
        arguments = [guess[i].node if i in guess else _node_for(args[i], nodes, anchor) for i in replacement.inputs]
        site = Site(nodes, arguments, replacement.module, results, floats + comparison.floats)  # type: ignore[arg-type]
        soundness.check_site(site, self._index)
        if not self._rule.built_in:
            own_backward.check_joint_site(site, self._rule)
        return site

    def _pattern_arguments(self, args: Sequence[Any], precision: Precision) -> Sequence[Any]:
        return precision.widen(self._found.arguments(*args) if self._found.arguments else args)

    def _ask_when(self, anchor: fx.Node, args: list[Any], precision: Precision) -> None:
        when, mode = self._rule.when, self._tracer.mode
        if when is None:
            return

        try:
            with fakes.running_fake(mode), guards_forbidden(mode):
                answer = bool(by_position(when)(*self._pattern_arguments(args, precision)))
        except GuardNeeded as error:
            reason = f"`when` depends on a dynamic size ({error}), and a rule may not fix one"
            raise Miss(anchor, reason, Miss.DECLINED) from None
        if not answer:
            raise Miss(anchor, f"`when` said no for {_list(args)}", Miss.DECLINED)

    def _replacement(self, anchor: fx.Node, args: list[Any], pattern: Trace, precision: Precision) -> Trace:
        replace, finish = by_position(self._rule.replacement), self._found.finish

        def function(*values: Any, dense: Collection[int] = ()) -> Any:
            args = [value.contiguous() if i in dense else value for i, value in enumerate(values)]
            result = replace(*self._pattern_arguments(args, precision))
            return finish(result, *args) if finish else result

        key = self._rule, self._found, precision
        traced = self._tracer.replacement(key, function, args, self._dialect)
        if isinstance(traced, Trace) and (dense := [i for i in traced.written if layout.is_expanded(args[i])]):
            on_copies = functools.partial(function, dense=dense)
            traced = self._tracer.replacement((*key, *dense), on_copies, args, self._dialect)
        if isinstance(traced, GuardNeeded):
            raise Miss(anchor, f"the replacement depends on a dynamic size ({traced}), and a rule may not fix one")
        if isinstance(traced, Exception):
            raise Miss(anchor, f"the replacement does not run on {_list(args)}: {headline(traced)}")
        if traced.results != pattern.results:
            raise Miss(anchor, f"the replacement gives {traced.results} values, the pattern {pattern.results}")
        if self._rule.aten_only and (call := next(filter(effects.is_custom, traced.module.graph.nodes), None)):
            raise Miss(anchor, f"it would need {op_name(call)}, and a delegate gets only torch's ops", Miss.DECLINED)
        return traced

    def _results(
        self, pattern: Trace, replacement: Trace, own: GraphIndex, comparison: Comparison, may_round: bool
    ) -> list[SiteOutput]:
        """Pair each value of the replacement with the node that has that value in the graph, where one has."""
        indices = {index: index for index in range(pattern.results)} | {
            pattern.results + place: replacement.results + replacement.written.index(position)
            for place, position in enumerate(pattern.written)
            if position in replacement.written
        }
        results: dict[fx.Node, SiteOutput] = {}
        for own_index, index in indices.items():
            wanted = own.ref(pattern.outputs[own_index])
            start = self._counterpart(wanted.term, own, comparison)
            if start is None:
                continue
            value = value_of(replacement.outputs[index])
            places = fitting.places(self._index, start, comparison)
            options = [ref for ref in places if comparison.same_value(wanted, ref)]
            node = fitting.choose(start, options, wanted.value, value, may_round)
            shared = fitting.is_shared(replacement, index, [result.index for result in results.values()])
            if node not in results:
                results[node] = SiteOutput(node, index, self._adjustment(value, node, shared))
        return list(results.values())

    def _counterpart(self, term: Term, own: GraphIndex, comparison: Comparison) -> fx.Node | None:
        found = next((theirs.node for mine, theirs in comparison.pairs if mine is term), None)
        if found is not None or term.node.graph is not own.graph or term.node.op == "get_attr":
            return found
        form = own.forms(term)[0]
        source = self._counterpart(form.operands[0].term, own, comparison) if form.kind == ITEM else None
        return source and output(source, form.options["index"])

    def _adjustment(self, value: torch.Tensor, node: fx.Node, shared: bool) -> fx.GraphModule | None:
        adjustment = fitting.adjustment_for(value, node, shared)
        if adjustment is None:
            return None
        wanted = value_of(node)
        key, adjust = (adjustment, signature(wanted)), functools.partial(adjustment.run, like=wanted)
        traced = self._tracer.replacement(key, adjust, [value], self._dialect)
        if isinstance(traced, Exception):
            reason = f"the replacement's {describe(value)} cannot be laid out as the site's: {headline(traced)}"
            raise Miss(node, reason)
        return traced.module


def _nodes(comparison: Comparison, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> list[fx.Node]:
    """Return the site's ops, with the views and casts between its inputs and its outputs."""
    terms = {theirs for _, theirs in comparison.pairs}
    nodes = {term.node for term in terms}
    for ref in (*comparison.reads, *outputs):
        chain = ref.chain()
        stop = next((place for place, link in enumerate(chain) if link in inputs), None)
        if ref.term in terms or ref in outputs:
            stop = None
        elif stop is None:
            continue
        for link in chain[:stop]:
            if link.node is not None:
                nodes.add(link.node)
                if link.parent is not None and link.node.args[0] is not link.parent.node:
                    nodes.add(link.node.args[0])  # type: ignore[arg-type]  # The split that it is a part of.
    for ref in outputs:
        source: Any = ref.term.node
        while source not in {term.node for term in terms}:  # An item of a tuple that nothing in the site reads.
            nodes.add(source)
            source = source.args[0]
    return sorted(nodes)


def _node_for(number: Any, nodes: Sequence[fx.Node], anchor: fx.Node) -> fx.Node:
    """Return the node that gives a captured number which depends on a dynamic size."""
    for source in (source for node in nodes for source in node.all_input_nodes):
        if isinstance(value_of(source), fakes.SYMBOLIC) and fakes.to_sympy(value_of(source)) == fakes.to_sympy(number):
            return source
    raise Miss(anchor, f"a number parameter would be the dynamic size {number}")


def _list(args: Sequence[Any]) -> str:
    return f"({', '.join(dtype_name(arg) if isinstance(arg, torch.dtype) else describe(arg) for arg in args)})"
