"""One traced call of a module, and the copies of it that stand for later calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._guards import Guard, Source

from fxgraft._torch import fakes
from fxgraft.capture import sources
from fxgraft.capture.guards import expressions
from fxgraft.capture.reuse import indexed, layer_calls
from fxgraft.capture.reuse.layer_calls import Arguments, LayerResult, NotReusable, is_inert, modes, source_of
from fxgraft.capture.reuse.layer_state import first_difference
from fxgraft.capture.reuse.mutations import holds_attributes_only, name_of
from fxgraft.capture.reuse.watched import CallStart, WatchedCapture
from fxgraft.graph.captured import changes_metadata


class Template:
    def __init__(self, reuse: WatchedCapture, module: Any, start: CallStart, result: VariableTracker) -> None:
        output, mutations, arguments = reuse.output, reuse.mutations, start.arguments
        if unclear := reuse.unclear_reads[start.unclear_reads :]:
            raise NotReusable(unclear[0])
        self._module = module.value
        self._reuse, self._start, self._mutations = reuse, start, len(mutations.log)
        self._source, self._name = sources.unwrapped(module.source), _path(module)
        self._under, self._calls = start.under, reuse.indexed_calls[start.calls :]
        read = reuse.reads.all()
        self._reads, self._parts = len(read), [source for source in read if self._under(source)]
        self._aliases = self._find_aliases()
        set_outside, self._read = indexed.apart_from(self._calls, mutations, start.mutations, start.attributes_read)
        self._set = {id(variable): variable for variable in set_outside if id(variable) in mutations.older}
        self._uses = {id(owner) for owner, _ in self._read} | self._set.keys()
        self._find_reachable()
        if any(map(layer_calls.is_iterator, self._reachable.values())):
            raise NotReusable("it can get at an iterator")
        self._require_bare_tensors([*arguments.leaves, result])
        for variable in mutations.log[start.mutations :]:
            if self._under(variable.source) or id(variable) in arguments.containers:
                raise NotReusable(f"it changes {name_of(variable)}")
        if (changed := self._first_mutation(start.mutations)) is not None:
            raise NotReusable(f"it changes {name_of(changed)}")
        if reuse.outside_the_graph() != start.outside_the_graph:
            raise NotReusable("it has an effect that is no part of the graph")
        for tracked in output.tracked_fakes:
            if fakes.symbols_in(tracked.fake) and self._under(tracked.source):
                raise NotReusable(f"{sources.describe(tracked.source.name)} is dynamic")
        self._steps = self._find_steps()
        own = {step for step in self._steps if isinstance(step, fx.Node)}
        used = [given for node in self._steps if isinstance(node, fx.Node) for given in node.all_input_nodes]
        inputs = dict.fromkeys(node for node in used if node not in own)
        arguments.require_unchanged()
        self._check_calls(own, inputs)
        passed_on = [node for call in self._calls for node in call.examples]
        self._result = LayerResult(result, own, [*inputs, *arguments.nodes, *passed_on], arguments)
        # Dynamo forgets what it knew of a tensor whose version moves, so these must move in a copy too.
        self._written = [node for node in inputs if layer_calls.version(node.meta.get("example_value"))]
        self._own_inputs = {node: source for node in inputs if self._under(source := source_of(node))}
        self._guards = [guard for guard in output.guards if self._is_own(guard)]
        self._ordered = [source for source in output.guard_on_key_order if self._under(source)]
        self._aliases += [
            (guard.originating_source, other) for guard in self._guards if (other := expressions.same_object(guard))
        ]
        self._pinned = self._also_reached()
        self._expected = self._evaluate_guards()

    def _require_bare_tensors(self, variables: Iterable[VariableTracker]) -> None:
        if self._reuse.mutations.has_tensor_with_attributes(variables, self._reuse.reads.value):
            raise NotReusable("it takes or gives a tensor that has Python attributes")

    def _find_steps(self) -> list[fx.Node | indexed.IndexedCall]:
        """Return the nodes to copy, with each indexed call in the place of the nodes that it made."""
        nodes = layer_calls.nodes_after(self._reuse.output.graph, self._start.last_node)
        inside, after = {node for call in self._calls for node in call.nodes}, set(nodes)
        steps: list[Any] = [call for call in self._calls if call.last_before not in after]
        for node in nodes:
            if node not in inside:
                if node.op not in ("call_function", "call_method"):
                    raise NotReusable("it has control flow, a custom backward or a constant tensor")
                if changes_metadata(node) and node.args[0] not in after:
                    raise NotReusable("it changes the shape or the storage of a tensor that it did not make")
                if any(map(fakes.depends_on_data, fakes.tree_leaves(node.meta.get("example_value")))):
                    raise NotReusable("it has a size or a number that depends on data")
                steps.append(node)
            steps += [call for call in self._calls if call.last_before is node]
        return steps

    def _check_calls(self, own: set[fx.Node], inputs: Iterable[fx.Node]) -> None:
        for call in self._calls:
            call.require_apart(self._reuse.mutations, self._set, self._calls)
            call.require_repeatable(self._start.arguments, own, self._start.modes)
            hidden = set(call.nodes).difference(call.result.nodes)
            has_own_index = all(map(self._under, call.indices.values()))
            if self._sees_arguments or not has_own_index or not hidden.isdisjoint(inputs):
                raise NotReusable(f"it may see what it keeps in a {type(call.owner.value).__name__} in another way too")

    def _is_own(self, guard: Guard) -> bool:
        return self._under(guard.originating_source) or self._under(expressions.same_object(guard))

    def _find_aliases(self) -> list[tuple[Source, Source]]:
        """Return the pairs of sources that gave one object. Dynamo reads through the first, at times with no guard."""
        if lost := [source for source in self._reuse.reads.lost if self._under(source)]:
            raise NotReusable(f"{sources.describe(lost[0].name)} cannot be read again")
        return [
            (source, first)
            for source, first in self._reuse.reads.aliases
            if self._under(source) or self._under(first) or sources.is_argument(first) != sources.is_argument(source)
        ]

    def _find_reachable(self) -> None:
        """Find the mutable objects that the layer can get at: older ones but the frame's arguments, and their parts."""
        mutations, owners = self._reuse.mutations, indexed.owners_of(self._calls)
        passed = [leaf for leaf in self._start.arguments.leaves if layer_calls.node_of(leaf) is None]
        passed = [leaf for leaf in passed if id(leaf.unwrap()) not in owners]
        outside = [variable for variable in mutations.older.values() if not sources.is_argument(variable.source)]
        self._reachable = mutations.reachable([*passed, *outside])
        leads = [variable.source for variable in self._reachable.values() if not is_inert(variable)]
        self._sees_arguments = any(map(sources.is_argument, [*leads, *itertools.chain(*self._aliases)]))
        if self._sees_arguments:
            self._reachable |= mutations.reachable(mutations.older.values())

    def _first_mutation(self, since: int) -> VariableTracker | None:
        """Return an object that the layer can get at, and that is not as it was when the layer was traced."""
        mutations = self._reuse.mutations
        before, now = self._start.net, mutations.net()
        differ = {key[0] for key in before.keys() | now.keys() if before.get(key) is not now.get(key)}
        for variable in mutations.log[since:]:
            if id(variable) not in mutations.older:
                if id(variable) in self._reachable:
                    return variable
            elif (self._sees_arguments or not sources.is_argument(variable.source)) and (
                not holds_attributes_only(variable) or (variable in differ and id(variable) in self._uses)
            ):
                return variable
        return None

    def _also_reached(self) -> set[fx.Node]:
        """Return the arguments that the layer may have reached in another way too, and so must be the same later."""
        passed = set(self._start.arguments.nodes)
        duplicates = {other for guard in self._reuse.output.guards if (other := expressions.same_object(guard))}
        held = {
            proxy.node for variable in self._reachable.values() if (proxy := vars(variable).get("proxy")) is not None
        }
        return passed & held | {
            node
            for node in passed
            if (source := source_of(node)) is not None
            and isinstance(node.meta.get("example_value"), torch.Tensor)
            and (source in duplicates or not sources.is_argument(source))
        }

    def _evaluate_guards(self) -> dict[expressions.SourcedExpr, Any]:
        values = self._reuse.values
        try:
            on_values = [guard for guard in self._guards if not expressions.same_object(guard)]
            wanted = [pair for guard in on_values for pair in expressions.exprs_of(guard, values)]
            wanted += [(source, expressions.KEYS) for source in self._ordered]
            wanted += self._reuse.unguarded.across_layers(self._parts)
            return {(source, expr): values.apply(expr.expression, values.value(source)) for source, expr in wanted}
        except Exception as error:
            raise NotReusable(f"its guards cannot be moved to another layer: {error}") from None

    def fit(self, module: Any, arguments: Arguments) -> Callable[[Any], VariableTracker]:
        """Return what adds this call to the graph. Raise `NotReusable`, with nothing changed, if it would differ."""
        reuse = self._reuse
        nodes = self._start.arguments.renaming(arguments, self._pinned)
        self._require_bare_tensors(arguments.leaves)
        if modes(reuse.output) != self._start.modes:
            raise NotReusable("it runs in another grad or autocast mode than an earlier one")
        if (changed := self._first_mutation(self._mutations)) is not None:
            raise NotReusable(f"{name_of(changed)} changes between the layers")
        if not all(call.route.leads_to(call.owner, reuse.mutations) for call in self._calls):
            raise NotReusable("the object that it passes its index to is replaced between the layers")
        move = sources.Move(self._source, sources.unwrapped(module.source))
        indices = [reuse.reads.value(move(source)) for call in self._calls for source in call.indices.values()]
        if not all(type(index) is int for index in indices):
            raise NotReusable("its index is missing, or is no whole number")
        if (path := first_difference(self._module, module.value, reuse.attribute_reads)) is not None:
            raise NotReusable(f"{sources.describe(module.source.name + path)} differs from that of an earlier layer")
        self._compare(move)
        self._compare_identities(move, arguments)
        return functools.partial(self._stamp, module, arguments, nodes, move)

    def _compare(self, move: sources.Move) -> None:
        values = self._reuse.values
        older = self._reuse.mutations.older
        changed = {
            key for key, tracked in self._reuse.output.side_effects.id_to_variable.items() if id(tracked) in older
        }
        for (source, expr), expected in self._expected.items():
            try:
                mine, other = values.value(source), values.value(move(source))
                agrees = expressions.agree(expr, expected, values.apply(expr.expression, other))
                # A function's closure is guarded only once it is traced.
                if expr.comparison == "function" and mine is not other:
                    agrees &= mine in self._reuse.unguarded.inlined
            except Exception:
                agrees = False
            if not agrees or (mine is not other and not changed.isdisjoint((id(mine), id(other)))):
                raise NotReusable(f"{sources.describe(move(source).name)} differs from that of an earlier layer")
        for first, second in self._aliases:
            identity = self._reuse.reads.identity(move(first))
            if identity is None or identity != self._reuse.reads.identity(move(second)):
                raise NotReusable(f"{sources.describe(first.name)} is also {sources.describe(second.name)}")

    def _compare_identities(self, move: sources.Move, arguments: Arguments) -> None:
        """Raise `NotReusable` unless the later layer's parts are as distinct as this one's: `is` gets no guard."""
        reads = self._reuse.reads
        given = [variable.source for variable in self._reachable.values()] + list(map(source_of, arguments.nodes))
        passed = {reads.identity(source) for source in given if source is not None}
        stands_for: dict[int, int] = {}
        for source in self._parts:
            moved = move(source)
            if reads.identity(moved) is None:
                raise NotReusable(f"{sources.describe(moved.name)} is missing")
            mine, other = reads.value(source), reads.value(moved)
            if not isinstance(mine, torch.Tensor) and not hasattr(mine, "__dict__") and type(mine) not in (list, dict):
                continue
            ways = reads.ways_to(other)
            earlier = [at for at in ways.values() if at < self._reads]
            met = earlier and (list(ways) != [moved.name] or earlier[0] >= self._start.reads)
            if stands_for.setdefault(id(other), id(mine)) != id(mine) or (
                mine is not other and (met or id(other) in passed)
            ):
                raise NotReusable(f"{sources.describe(moved.name)} is also reached in another way")

    def _stamp(
        self, module: Any, arguments: Arguments, nodes: dict[fx.Node, fx.Node], move: sources.Move, tx: Any
    ) -> VariableTracker:
        output = self._reuse.output
        for guard in self._guards:
            other = expressions.same_object(guard)
            create = functools.partial(guard.inner_create_fn(), source_b=move(other)) if other else guard.create_fn
            if guard.create_fn_name() != "TENSOR_MATCH":
                moved = Guard(move(guard.originating_source), create, stack=guard.stack, user_stack=guard.user_stack)
                output.guards.add(moved, collect_debug_stack=False)
            elif (source := move(guard.originating_source)) != guard.originating_source:
                VariableBuilder(tx, source)(self._reuse.values.value(source))
        output.guard_on_key_order.update(map(move, self._ordered))
        # A template that is being traced around this call learns what the call would have read and set.
        output.root_tracer.traced_sources.update(map(move, self._parts))
        self._reuse.mutations.attributes_read += self._read
        self._reuse.mutations.log += self._set.values()
        for node, source in self._own_inputs.items():
            variable = VariableBuilder(tx, move(source))(self._reuse.values.value(move(source)))
            nodes.setdefault(node, variable.as_proxy().node)
        stack = functools.cache(functools.partial(self._module_stack, dict(tx.nn_module_stack), _path(module)))
        for step in self._steps:
            if isinstance(step, fx.Node):
                copy = nodes[step] = output.graph.node_copy(step, lambda node: nodes.get(node, node))
                copy.meta["nn_module_stack"] = stack(tuple(step.meta.get("nn_module_stack", {}).items()))
            else:
                call = self._repeat(step, arguments, nodes, move, tx)
                call.module_stack = tuple(stack(step.module_stack).items())
                for node in call.nodes:
                    node.meta["nn_module_stack"] = stack(step.module_stack)
        torch.autograd.graph.increment_version([nodes.get(node, node).meta["example_value"] for node in self._written])
        return self._result.rebuild(tx, nodes, arguments)

    def _repeat(
        self,
        call: indexed.IndexedCall,
        arguments: Arguments,
        nodes: dict[fx.Node, fx.Node],
        move: sources.Move,
        tx: Any,
    ) -> indexed.IndexedCall:
        """Trace an indexed call and add its results to `nodes`. A `NotReusable` from here comes too late to trace."""
        reuse = self._reuse
        given = {id(a.unwrap()): b for a, b in zip(self._start.arguments.leaves, arguments.leaves, strict=True)}

        def stands_for(leaf: Any) -> Any:
            if id(leaf) in call.indices:
                source = move(call.indices[id(leaf)])
                return LazyVariableTracker.create(reuse.values.value(source), source)
            node = layer_calls.node_of(leaf)
            if id(leaf.unwrap()) in given or node is None:
                return given.get(id(leaf.unwrap()), leaf)
            return layer_calls.tensor_variable(tx, nodes[node], call.examples[node])

        later, kept = call.again(stands_for), reuse.outside_the_graph()
        reuse.run_indexed(later, tx)
        later.require_apart(reuse.mutations, self._set, self._calls)
        call.result.guard_equal(later.result)
        for mine, other in call.result.renaming(later.result, ()).items():
            if nodes.get(mine, other) is not other or (mine not in nodes and other in nodes.values()):
                raise NotReusable("other tensors are one and the same")
            nodes[mine] = other
        has_noted_more = kept != reuse.outside_the_graph()
        if reuse.mutations.lost_track or has_noted_more or self._first_mutation(self._mutations) is not None:
            raise NotReusable("it has another effect")
        return later

    def _module_stack(self, outer: dict[str, Any], name: str, stack: tuple[Any, ...]) -> dict[str, Any]:
        inner = [(path.replace(self._name, name, 1), kind) for _, (path, kind) in stack[self._start.depth :]]
        return outer | {path: (path, kind) for path, kind in inner}


def _path(module: Any) -> str:
    return sources.module_path(module.get_nn_module_stack_source().name)
