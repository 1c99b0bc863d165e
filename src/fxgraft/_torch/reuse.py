"""Capturing a repeated layer once.

The first call of a module is traced as usual, and its nodes and guards are kept as a template. A later module gets
copies of both if it would pass those guards and has arguments of the same kind. So the graph and its guards are those
that Dynamo would have made. All hooks are on the objects of one capture; nothing of torch's or the model's is changed.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import config
from torch._dynamo.source import ConstantSource
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.nn_module import UnspecializedBuiltinNNModuleVariable, UnspecializedNNModuleVariable
from torch._guards import Guard, Source

from fxgraft._torch import fakes, guards, sources, unguarded
from fxgraft._torch.changes import Changes, holds_attributes_only, name_of
from fxgraft._torch.layer_calls import Arguments, NotReusable, Result, bookkeeping, is_inert, modes
from fxgraft._torch.reads import Reads

_MOST_TEMPLATES = 12
_MOST_FAILURES = 3
"""For one class of module."""
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass
class Tally:
    """How the calls of one class of module were captured."""

    traced: int = 0
    reused: int = 0
    reason: str = ""
    """Why the last one that was traced could not be reused, or could not reuse an earlier one."""


class Reuse:
    """Watches one capture, from before it first reads the model."""

    def __init__(self, tx: Any) -> None:
        self.tallies: dict[type, Tally] = {}
        self.output = tx.output
        self.values = sources.Evaluator(tx.f_locals, tx.f_globals)
        self.reads = Reads(self.output, self.values)
        self.missing_keys = unguarded.MissingKeys(tx)
        self.changes = Changes(self.output, _watch_calls)
        self._templates: dict[type, list[_Template]] = {}
        self._failures: Counter[type] = Counter()
        self.output.fxgraft_reuse = self

    def call(self, tx: Any, module: Any, args: Any, kwargs: Any, trace: Callable[[], VariableTracker]) -> Any:
        kind = type(module.value)
        if self.changes.lost_track:
            return trace()
        tally = self.tallies.setdefault(kind, Tally())
        templates = self._templates.setdefault(kind, [])
        if self.output.current_tracer is not self.output.root_tracer or module.source is None:
            tally.traced, tally.reason = tally.traced + 1, "it is called inside a checkpoint or another higher-order op"
            return trace()
        arguments = Arguments(args, kwargs)
        reason = tally.reason
        for template in reversed(templates):
            try:
                stamp = template.fit(module, arguments)
            except NotReusable as error:
                reason = str(error)
                continue
            tally.reused += 1
            return stamp(tx)
        tally.traced, tally.reason = tally.traced + 1, reason
        if len(templates) == _MOST_TEMPLATES or self._failures[kind] >= _MOST_FAILURES:
            return trace()
        start = _Start(self, tx, arguments)
        with config.patch(specialize_float=True):
            result = trace()
        try:
            if self.changes.lost_track:
                raise NotReusable("it has control flow or a custom backward")
            templates.append(_Template(self, module, start, result))
        except NotReusable as error:
            self._failures[kind] += 1
            tally.reason = str(error)
        return result


class _Start:
    """The capture's state as a call begins."""

    def __init__(self, reuse: Reuse, tx: Any, arguments: Arguments) -> None:
        output = reuse.output
        self.arguments, self.changes, self.depth = arguments, len(reuse.changes.log), len(tx.nn_module_stack)
        self.net = reuse.changes.net()
        self.last_node = next(reversed(output.graph.nodes), None)
        self.reads, self.codes = len(reuse.reads.all()), len(output.tracing_context.traced_code)
        self.modes, self.bookkeeping = modes(output), bookkeeping(output)


class _Template:
    def __init__(self, reuse: Reuse, module: Any, start: _Start, result: VariableTracker) -> None:
        output, arguments = reuse.output, start.arguments
        self._reuse, self._start, self._changes = reuse, start, len(reuse.changes.log)
        self._source, self._name = sources.unwrapped(module.source), _path(module)
        self._under = sources.Under(self._source)
        read = reuse.reads.all()
        self._reads, self._parts = len(read), [each for each in read if self._under(each)]
        self._aliases = self._find_aliases()
        traced = output.tracing_context.traced_code[start.codes :]
        self._runs_torch_alone = not arguments.opaque and all(each.co_filename.startswith(_TORCH) for each in traced)
        self._find_reachable()
        for each in reuse.changes.log[start.changes :]:
            if self._under(each.source) or id(each) in arguments.containers:
                raise NotReusable(f"it changes {name_of(each)}")
        if (changed := self._first_change(start.changes)) is not None:
            raise NotReusable(f"it changes {name_of(changed)}")
        assumed = any(isinstance(sources.root(each), ConstantSource) for each in read[start.reads :])
        if assumed or (modes(output), bookkeeping(output)) != (start.modes, start.bookkeeping):
            raise NotReusable("it has an effect that is no part of the graph")
        for each in output.tracked_fakes:
            if fakes.symbols_in(each.fake) and self._under(each.source):
                raise NotReusable(f"{sources.describe(each.source.name)} is dynamic")
        self._nodes = _nodes_after(output.graph, start.last_node)
        own = set(self._nodes)
        inputs = dict.fromkeys(each for node in self._nodes for each in node.all_input_nodes if each not in own)
        arguments.require_unchanged()
        self._result = Result(result, own, [*inputs, *arguments.nodes], arguments)
        self._written = _written(inputs)
        self._own_inputs = {node: source for node in inputs if self._under(source := _source_of(node))}
        self._guards = [each for each in output.guards if self._is_own(each)]
        self._ordered = [each for each in output.guard_on_key_order if self._under(each)]
        self._aliases += [
            (each.originating_source, other) for each in self._guards if (other := guards.same_object(each))
        ]
        self._pinned = self._also_reached()
        self._expected = self._look()

    def _is_own(self, guard: Guard) -> bool:
        return self._under(guard.originating_source) or self._under(guards.same_object(guard))

    def _find_aliases(self) -> list[tuple[Source, Source]]:
        """Pairs of sources that gave one object. Dynamo reads it through the first alone, at times with no guard."""
        if lost := [each for each in self._reuse.reads.lost if self._under(each)]:
            raise NotReusable(f"{sources.describe(lost[0].name)} cannot be read again")
        return [
            (source, first)
            for source, first in self._reuse.reads.aliases
            if self._under(source) or self._under(first) or sources.is_argument(first) != sources.is_argument(source)
        ]

    def _find_reachable(self) -> None:
        """What the layer can get at, of all that changes: any older object but the frame's arguments, and what those hold."""
        changes, passed = self._reuse.changes, self._start.arguments.opaque
        outside = [each for each in changes.older.values() if not sources.is_argument(each.source)]
        self._reachable = changes.reachable([*passed, *outside])
        leads = [each.source for each in self._reachable.values() if not is_inert(each)]
        self._sees_arguments = any(map(sources.is_argument, [*leads, *itertools.chain(*self._aliases)]))
        if self._sees_arguments:
            self._reachable |= changes.reachable(changes.older.values())

    def _first_change(self, since: int) -> VariableTracker | None:
        """An object that the layer can get at, and that is not as it was when the layer was traced."""
        changes = self._reuse.changes
        before, now = self._start.net, changes.net()
        differ = {key[0] for key in before.keys() | now.keys() if before.get(key) is not now.get(key)}
        for each in changes.log[since:]:
            if id(each) not in changes.older:
                if id(each) in self._reachable:
                    return each
            elif self._sees_arguments or not sources.is_argument(each.source):
                hidden = self._runs_torch_alone and not self._aliases
                if not holds_attributes_only(each) or (each in differ and not hidden):
                    return each
        return None

    def _also_reached(self) -> set[fx.Node]:
        """The arguments that the layer may have got at in another way too. A later call must pass these very ones."""
        passed = set(self._start.arguments.nodes)
        duplicates = {other for guard in self._reuse.output.guards if (other := guards.same_object(guard))}
        held = {each.proxy.node for each in self._reachable.values() if "proxy" in vars(each)}  # type: ignore[attr-defined]
        return passed & held | {
            node
            for node in passed
            if (source := _source_of(node)) is not None
            and isinstance(node.meta.get("example_value"), torch.Tensor)
            and (source in duplicates or not sources.is_argument(source))
        }

    def _look(self) -> dict[tuple[Source, guards.Look], Any]:
        values = self._reuse.values
        try:
            wanted = [
                (each.originating_source, look)
                for each in self._guards
                if guards.same_object(each) is None
                for look in guards.looks(each, values.value(each.originating_source))
            ]
            wanted += [(source, guards.KEYS) for source in self._ordered]
            wanted += unguarded.looks(self._parts, values, self._reuse.missing_keys)
            return {(source, look): values.apply(look.expression, values.value(source)) for source, look in wanted}
        except Exception as error:
            raise NotReusable(f"its guards cannot be moved to another layer: {error}") from None

    def fit(self, module: Any, arguments: Arguments) -> Callable[[Any], VariableTracker]:
        """What adds this call to the graph. Raises `NotReusable`, with nothing changed, if it would differ."""
        reuse = self._reuse
        nodes = self._start.arguments.renaming(arguments, self._pinned)
        if modes(reuse.output) != self._start.modes:
            raise NotReusable("it runs in another grad or autocast mode than an earlier one")
        if (changed := self._first_change(self._changes)) is not None:
            raise NotReusable(f"{name_of(changed)} changes between the layers")
        move = sources.Move(self._source, sources.unwrapped(module.source))
        self._compare(move)
        self._compare_identities(move, arguments)
        return functools.partial(self._stamp, module, arguments, nodes, move)

    def _compare(self, move: sources.Move) -> None:
        values = self._reuse.values
        older = self._reuse.changes.older
        changed = {key for key, each in self._reuse.output.side_effects.id_to_variable.items() if id(each) in older}
        for (source, look), expected in self._expected.items():
            try:
                mine, other = values.value(source), values.value(move(source))
                agrees = guards.agree(look, expected, values.apply(look.expression, other))
            except Exception:
                agrees = False
            if not agrees or (mine is not other and not changed.isdisjoint((id(mine), id(other)))):
                raise NotReusable(f"{sources.describe(move(source).name)} differs from that of an earlier layer")
        for first, second in self._aliases:
            try:
                shared = values.value(move(first)) is values.value(move(second))
            except Exception:
                shared = False
            if not shared:
                raise NotReusable(f"{sources.describe(first.name)} is also {sources.describe(second.name)}")

    def _compare_identities(self, move: sources.Move, arguments: Arguments) -> None:
        """Dynamo answers `a is b` with no guard, so the later layer's parts must be as distinct as this one's."""
        reads, values = self._reuse.reads, self._reuse.values
        given = [each.source for each in self._reachable.values()] + list(map(_source_of, arguments.nodes))
        passed = {reads.identity(each) for each in given if each is not None}
        stands_for: dict[int, int] = {}
        for source in self._parts:
            moved = move(source)
            try:
                mine, other = values.value(source), values.value(moved)
            except Exception:
                raise NotReusable(f"{sources.describe(moved.name)} is missing") from None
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
            other = guards.same_object(guard)
            create = (
                guard.create_fn if other is None else functools.partial(guard.inner_create_fn(), source_b=move(other))
            )
            if guard.create_fn_name() != "TENSOR_MATCH":
                moved = Guard(move(guard.originating_source), create, stack=guard.stack, user_stack=guard.user_stack)
                output.guards.add(moved, collect_debug_stack=False)
            elif (source := move(guard.originating_source)) != guard.originating_source:
                VariableBuilder(tx, source)(self._reuse.values.value(source))
        output.guard_on_key_order.update(map(move, self._ordered))
        output.root_tracer.traced_sources.update(map(move, self._parts))
        for node, source in self._own_inputs.items():
            variable = VariableBuilder(tx, move(source))(self._reuse.values.value(move(source)))
            nodes.setdefault(node, variable.as_proxy().node)
        stack = functools.cache(functools.partial(self._module_stack, dict(tx.nn_module_stack), _path(module)))
        for node in self._nodes:
            copy = nodes[node] = output.graph.node_copy(node, lambda each: nodes.get(each, each))
            copy.meta["nn_module_stack"] = stack(tuple(node.meta.get("nn_module_stack", {}).items()))
        torch.autograd.graph.increment_version([nodes.get(each, each).meta["example_value"] for each in self._written])
        return self._result.rebuild(tx, nodes, arguments)

    def _module_stack(self, outer: dict[str, Any], name: str, stack: tuple[Any, ...]) -> dict[str, Any]:
        inner = [(path.replace(self._name, name, 1), kind) for _, (path, kind) in stack[self._start.depth :]]
        return outer | {path: (path, kind) for path, kind in inner}


def _nodes_after(graph: fx.Graph, last: fx.Node | None) -> list[fx.Node]:
    nodes = []
    for node in reversed(graph.nodes):
        if node is last or node.op == "placeholder":
            break
        if node.op not in ("call_function", "call_method"):
            raise NotReusable("it has control flow, a custom backward or a constant tensor")
        if any(map(fakes.depends_on_data, fakes.tree_leaves(node.meta.get("example_value")))):
            raise NotReusable("it has a size or a number that depends on data")
        nodes.append(node)
    return nodes[::-1]


def _written(inputs: Iterable[fx.Node]) -> list[fx.Node]:
    """The inputs that may have been written: Dynamo forgets what it knew of a tensor whose version moves."""
    values = {node: node.meta.get("example_value") for node in inputs}
    return [
        node
        for node, each in values.items()
        if isinstance(each, torch.Tensor) and not each.is_inference() and each._version
    ]


def _source_of(node: fx.Node) -> Any:
    return node.meta["grapharg"].source if "grapharg" in node.meta else None


def _path(module: Any) -> str:
    return sources.module_path(module.get_nn_module_stack_source().name)


def _watch_calls(variable: VariableTracker) -> None:
    variable.__class__ = _WATCHED.get(type(variable), type(variable))


def _watched(base: Any) -> type:
    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
        trace = functools.partial(base.call_function, self, tx, args, kwargs)
        return tx.output.fxgraft_reuse.call(tx, self, args, kwargs, trace)

    return type(base)(base.__name__, (base,), {"call_function": call_function})


_WATCHED = {each: _watched(each) for each in (UnspecializedNNModuleVariable, UnspecializedBuiltinNNModuleVariable)}
