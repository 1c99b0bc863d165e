"""Grafting the replacements that bring a backward of their own into the captured graph, so that autograd meets them.

Rules see the joint graph, in which the backward is the pattern's already. So these sites are looked for earlier, in
the forward pass alone. Only the captured calls that a site has a part of are opened to ATen; all others stay as they
are. Where that cannot be done, the reason is handed on to the joint graph, in which the rule then refuses the site.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.errors import headline
from fxgraft.graph import edit, effects, meta, op_name
from fxgraft.graph.subgraphs import all_nodes, graph_modules_in
from fxgraft.graph.values import signature, tensors_in, value_of
from fxgraft.lower.forward import Call, Forward, under_autocast, write_to_copy
from fxgraft.lower.tracing import Dialect, set_dialects
from fxgraft.observer import Observer
from fxgraft.ops.gradient import can_need_gradient
from fxgraft.rewrite import own_backward
from fxgraft.rewrite.driver import Driver, Origin
from fxgraft.rewrite.graph_index import is_live
from fxgraft.rewrite.pattern import RuleParts
from fxgraft.rewrite.runner import Pass, observed
from fxgraft.rewrite.search import Candidate
from fxgraft.rewrite.site import Site

_NOT_FOUND = (
    "the site is not there before autograd is traced, as it spans a change of mode, a write or the edge of a "
    "checkpoint, lies in control flow, or is made by another pass"
)


@dataclass(frozen=True, eq=False)
class EarlySite:
    """An early site is one whose replacement is differentiated by its own backward."""

    site: Site
    needed: Sequence[bool]
    """For each of the site's inputs, whether it needs a gradient."""
    gradients_after: fx.GraphModule
    """From the site's inputs, and a tangent for each of its outputs, to the replacement's `needed` gradients."""
    replay: Callable[[Sequence[Any], Callable[[EarlySite, Sequence[Any]], object]], None]
    """Runs the captured graph on real inputs, with no replacement, and shows a function the inputs of each site."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.site, name)

    def gradients_before(self) -> fx.GraphModule:
        """Return the like of `gradients_after` for the site's own ops."""
        return _gradient_graph(own_backward.differentiable(self.site.before()), self.site, self.needed)


def graft_before_autograd(
    captured: fx.GraphModule, inputs: Sequence[Any], passes: Mapping[str, Pass], dialect: Dialect
) -> list[tuple[str, Any]]:
    """Edit a captured graph that needs gradients. Return each `EarlySite`, after the name of its rule."""
    rules: dict[str, Any] = {
        name: rule for name, rule in passes.items() if isinstance(rule, RuleParts) and not rule.built_in
    }
    tracked = [node for node in all_nodes(captured.graph) if node.op.startswith("call_") and _has_history(node)]
    if not rules or not tracked:
        return []
    try:
        forward = Forward(captured, inputs, dialect)
    except Exception as error:
        _explain(tracked, None, f"tracing the forward pass alone raised {headline(error)}")
        return []
    _explain(tracked, None, _NOT_FOUND)
    set_dialects(forward.module, [dialect])
    finder = _Finder(forward.module.graph, rules, grafter := _Grafter(captured, forward))
    for name in rules:
        with observed(name, forward.module.graph, Observer(), post_grad=False):
            finder.apply(name)
    if finder.found:
        grafter.finish()
    return finder.found


class _Unusable(Exception):
    """A replacement's own backward cannot be used at a site, for the reason given."""


class _Finder(Driver):
    """Hands the sites of rules to a grafter, and leaves its own graph as it is. Of overlapping sites the first wins."""

    def __init__(self, graph: fx.Graph, rules: Mapping[str, RuleParts], grafter: _Grafter) -> None:
        super().__init__(graph, rules, Observer(), post_grad=False)
        self.found: list[tuple[str, Any]] = []
        self._grafter = grafter
        self._taken: dict[fx.Node, Site] = {}

    def _is_own_work(self, name: str, candidate: Candidate) -> bool:
        return any(pairing.theirs.node in self._taken for pairing in candidate.pairings)

    def _fire(self, name: str, site: Site, candidate: Candidate) -> None:
        if len(site.outputs) > 1 and self._closes_cycle(site):
            return
        if self._grafter.is_tracked(site) and own_backward.brings_backward(site):
            origin = Origin(name, None, self._holds_pattern(name, site.replacement))
            try:
                self.found.append((name, self._grafter.add(site, origin)))
            except _Unusable as reason:
                _explain([call.node for call in self._grafter.calls(site.outputs)], self._rules[name], str(reason))
                return
        self._taken |= dict.fromkeys(site.private_nodes(), site)

    def _closes_cycle(self, site: Site) -> bool:
        """Return whether one of a site's inputs depends on one of its outputs, once each earlier site is one call."""
        seen, pending = set(), list(site.arguments)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += self._taken[node].arguments if node in self._taken else node.all_input_nodes
        return not seen.isdisjoint(site.outputs)


class _Grafter:
    """Adds the calls of replacements to the captured graph, and at last gives them the readers of their sites."""

    def __init__(self, captured: fx.GraphModule, forward: Forward) -> None:
        self._captured, self._forward = captured, forward
        self._lowered: dict[fx.Node, list[fx.Node]] = {}
        """For each captured call, the nodes that it was lowered to."""
        for node in forward.module.graph.nodes:
            if (call := forward.call_of(node)) is not None:
                self._lowered.setdefault(call.node, []).append(node)
        self._copies: dict[tuple[fx.Graph, fx.Node], fx.Node] = {}
        self._opened: dict[fx.Node, fx.Node] = {}
        self._replaced: dict[fx.Node, fx.Node] = {}
        self._gradients: dict[Hashable, fx.GraphModule] = {}
        self._sites: dict[Any, EarlySite] = {}
        self._is_tracked = functools.cache(self._is_tracked_in)

    def calls(self, nodes: Iterable[fx.Node]) -> list[Call]:
        """Return the captured calls that some nodes were lowered from, in order."""
        return list(dict.fromkeys(filter(None, map(self._forward.call_of, sorted(nodes)))))

    def is_tracked(self, site: Site) -> bool:
        """Return whether a gradient flows through a site."""
        return any(self._is_tracked(node, call.node.graph) for node in site.outputs for call in self.calls([node]))

    def add(self, site: Site, origin: Origin) -> EarlySite:
        """Add the call of a site's replacement, or raise `_Unusable`."""
        calls = self.calls(site.private_nodes())
        graph, captured = calls[-1].node.graph, [call.node for call in calls]
        read = [*site.inputs, *(node for call in captured for node in self._lowered[call])]
        if len({call.run for call in calls}) > 1 or not all(self._is_within(node, graph) for node in read):
            raise _Unusable(_NOT_FOUND)
        if stop := next((call.node for call in self.calls(site.nodes) if _stops_gradient(call.node)), None):
            raise _Unusable(f"its {op_name(stop)} stops a gradient, which the replacement might not")
        needed = tuple(self._is_tracked(node, graph) for node in site.inputs)
        results = tuple((result.index, result.adjust) for result in site.results)
        inputs = signature(list(map(value_of, site.inputs))), tuple(map(site.inputs.index, site.arguments))
        key, replacement = (site.replacement, needed, inputs, results), own_backward.replacement_of(site)
        try:
            if key not in self._gradients:
                self._gradients[key] = _gradient_graph(replacement, site, needed)
        except Exception as error:
            raise _Unusable(f"tracing it raised {headline(error)}") from error
        early = EarlySite(site, needed, self._gradients[key], self._replay)
        self._sites[self._add_call(site, replacement, origin, captured).target] = early
        return early

    def finish(self) -> None:
        for old, new in (*self._opened.items(), *self._replaced.items()):
            old.replace_all_uses_with(new)
        _erase_unused([*self._opened, *self._copies.values()], {call.node for call in self._forward.calls})
        for write in filter(is_live, self._forward.private_writes):  # So that any order of the calls will do.
            write_to_copy(write)
        for module in graph_modules_in(self._captured):
            for node in list(module.graph.nodes):
                _move_inputs_ahead(node)
            module.recompile()
        self._snapshot = edit.working_copy(self._captured)

    def _add_call(self, site: Site, replacement: Any, origin: Origin, captured: Sequence[fx.Node]) -> fx.Node:
        graph = captured[-1].graph
        for node in itertools.chain.from_iterable(self._lowered[call] for call in captured):
            self._copy(node, graph)
        inputs, outputs = ([self._value(node, graph) for node in nodes] for nodes in (site.inputs, site.outputs))
        # The replacement may save values that the pattern does not, and which the model goes on to mutate.
        is_mutated = [any(map(fakes.was_written, tensors_in(value_of(node)))) for node in inputs]
        is_any_mutated = any(any(map(fakes.was_written, tensors_in(value_of(node)))) for node in captured)

        def replaced_site(*values: Any) -> list[torch.Tensor]:
            pairs = zip(values, is_mutated, strict=True)
            results = replacement(*(value.clone() if mutated else value for value, mutated in pairs))
            return [result.clone() for result in results] if is_any_mutated else results

        handed_on = {meta.ORIGIN: origin, meta.IN_OWN_BACKWARD: True}
        if any(map(effects.is_ordered, site.nodes)):
            handed_on[meta.HOLDS_COLLECTIVE] = True
        with graph.inserting_after(max(outputs)):
            call = graph.call_function(replaced_site, tuple(inputs))
        call.meta = edit.provenance(site.outputs[0]) | {"example_value": list(map(value_of, outputs))}
        meta.set_custom(call, meta.HANDED_ON, handed_on)
        with graph.inserting_before(call.next):
            items = edit.items_of(call, [edit.provenance(node, "example_value") for node in outputs])
        self._replaced |= zip(outputs, items, strict=True)
        for number in site.floats:
            fakes.specialise(number)
        return call

    def _value(self, node: fx.Node, graph: fx.Graph) -> fx.Node:
        return self._copies.get((graph, node)) or self._forward.captured(node, graph) or self._copy(node, graph)

    def _copy(self, node: fx.Node, graph: fx.Graph) -> fx.Node:
        """Copy a lowered node into a captured graph, in the place of any captured node that has its value."""
        if (graph, node) in self._copies:
            return self._copies[graph, node]
        arguments = {source: self._value(source, graph) for source in node.all_input_nodes}
        call, old = self._forward.call_of(node), self._forward.captured(node, graph)
        source = call.node if call is not None and call.node.graph is graph else graph.output_node()
        with graph.inserting_before(source):
            copy = edit.copy_node(node, graph, graph.owning_module, arguments.__getitem__)
        copy.meta = edit.provenance(source, "custom") | {"example_value": value_of(old or node)}
        if isinstance(node.target, OpOverload):
            copy.target, copy.args = own_backward.call_lowered, (node.target, *copy.args)
        if old is not None and torch.is_tensor(value_of(old)):
            self._opened[old] = copy
        return self._copies.setdefault((graph, node), copy)

    def _is_within(self, node: fx.Node, graph: fx.Graph) -> bool:
        """Return whether a value can be had in a captured graph: in a checkpoint, one from outside may not."""
        if self._forward.captured(node, graph) is not None:
            return True
        return node.op != "placeholder" and all(self._is_within(source, graph) for source in node.all_input_nodes)

    def _is_tracked_in(self, node: fx.Node, graph: fx.Graph) -> bool:
        if (captured := self._forward.captured(node, graph)) is not None:
            return _needs_gradient(captured)
        is_float = any(map(can_need_gradient, fakes.tree_leaves(value_of(node))))
        return is_float and any(self._is_tracked(source, graph) for source in node.all_input_nodes)

    def _replay(self, inputs: Sequence[Any], visit: Callable[[EarlySite, Sequence[Any]], object]) -> None:
        def visiting(early: EarlySite) -> Callable[..., Any]:
            def site(*values: Any) -> Any:
                visit(early, values)
                return own_backward.differentiable(early.site.before())(*values)

            return site

        module = edit.working_copy(self._snapshot)
        for node in all_nodes(module.graph):
            if node.op == "call_function" and node.target in self._sites:
                node.target = visiting(self._sites[node.target])
        with torch.no_grad(), under_autocast(self._forward.autocast):
            fx.Interpreter(module).run(*inputs)


def _gradient_graph(function: own_backward.Results, site: Site, needed: Sequence[bool]) -> fx.GraphModule:
    inputs, outputs = (list(map(value_of, nodes)) for nodes in (site.inputs, site.outputs))
    return own_backward.gradient_graph(function, inputs, needed, outputs)


def _needs_gradient(captured: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value_of(captured)))


def _has_history(captured: fx.Node) -> bool:
    """Return False for a weight or a view of one under `no_grad`, which still has `requires_grad`."""
    return any(tensor.grad_fn is not None for tensor in tensors_in(value_of(captured)))


def _stops_gradient(captured: fx.Node) -> bool:
    """Return whether a call gives floats from values that need a gradient and records none, as `detach` does."""
    is_float = any(map(can_need_gradient, fakes.tree_leaves(value_of(captured))))
    is_factory = "_like" in op_name(captured) or "::new_" in op_name(captured)
    return (
        is_float and not (is_factory or _has_history(captured)) and any(map(_needs_gradient, captured.all_input_nodes))
    )


def _explain(captured: Iterable[fx.Node], rule: RuleParts | None, reason: str) -> None:
    """Note why a rule, or with None any other, must refuse a site of the joint graph that ends in these calls."""
    for node in captured:
        earlier = node.meta.get("custom", {}).get(meta.HANDED_ON, {}).get(meta.NEEDS_GRADIENT, {})
        meta.set_custom(node, meta.HANDED_ON, {meta.NEEDS_GRADIENT: earlier | {rule: reason}})


def _erase_unused(nodes: Sequence[fx.Node], traced: set[fx.Node]) -> None:
    """Erase those of `nodes` that nothing uses, and the `traced` calls that only led to them."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in found and source in traced:
                found.add(source)
                pending.append(source)
    for graph in {node.graph for node in found}:
        edit.erase_unused(node for node in found if node.graph is graph)


def _move_inputs_ahead(node: fx.Node) -> None:
    for source in sorted(node.all_input_nodes):
        if source > node:
            node.prepend(source)
            _move_inputs_ahead(source)
