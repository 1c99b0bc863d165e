"""What is noted of one capture as Dynamo traces it: its reads, its mutations and its indexed calls."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from torch._dynamo import exc
from torch._dynamo.variables.base import VariableTracker
from torch._guards import Source

from fxgraft.capture import sources
from fxgraft.capture.guards.unguarded import Unguarded
from fxgraft.capture.reads import Reads
from fxgraft.capture.reuse import indexed, layer_calls
from fxgraft.capture.reuse.attribute_reads import AttributeReads
from fxgraft.capture.reuse.layer_calls import Arguments, modes
from fxgraft.capture.reuse.mutations import Mutations, holds_attributes_only
from fxgraft.capture.reuse.subscripts import Subscript

_LOAD_ATTR = dis.opmap["LOAD_ATTR"]
_NO_INDEXED_CALLS, _NO_REUSE = "fxgraft_no_indexed_calls", "fxgraft_no_reuse"
"""Notes on Dynamo's speculation log, which outlives a restart of the capture."""


class CallStart:
    """Holds the capture's state as a call begins."""

    def __init__(self, reuse: WatchedCapture, tx: Any, module: Any, arguments: Arguments) -> None:
        output = reuse.output
        self.under = sources.under(sources.unwrapped(module.source))
        self.arguments, self.mutations, self.depth = arguments, len(reuse.mutations.log), len(tx.nn_module_stack)
        self.net = reuse.mutations.net()
        self.last_node = layer_calls.last_node(output.graph)
        self.reads, self.calls = len(reuse.reads.all()), len(reuse.indexed_calls)
        self.attributes_read = len(reuse.mutations.attributes_read)
        self.unclear_reads = len(reuse.unclear_reads)
        self.modes, self.outside_the_graph = modes(output), reuse.outside_the_graph()


class WatchedCapture:
    """Hooks into one capture before it first reads the model. With a reason in `off`, every layer is traced."""

    def __init__(self, tx: Any, off: str | None, on_track: Callable[[VariableTracker], None]) -> None:
        self._off = off or getattr(tx.speculation_log, _NO_REUSE, None)
        self.unclear_reads: list[str] = []
        self.attribute_reads = AttributeReads(self._on_unclear_read)
        self.output = tx.output
        self.values = sources.Evaluator(tx.f_locals, tx.f_globals)
        self.reads = Reads(self.output, self.values)
        self.unguarded = Unguarded(self.output, self.values)
        self.mutations = Mutations(self.output, on_track)
        self.indexed_calls: list[indexed.IndexedCall] = []
        self._open: list[CallStart] = []
        """The calls that are being traced to become templates, outermost first."""
        self._indices_to_guard: list[Source] = []
        self._is_in_indexed_call = self._has_copied = False
        enter, indexing = self.output.push_tx, not hasattr(tx.speculation_log, _NO_INDEXED_CALLS)

        def entered(inner: Any) -> None:
            self.unguarded.watch(inner)
            if not self._off:
                self.attribute_reads.watch(inner)
            if indexing and not self._off:
                inner.inline_user_function_return = functools.partial(self._inline, inner)
                inner.dispatch_table[_LOAD_ATTR] = functools.partial(
                    self._load_attribute, inner.dispatch_table[_LOAD_ATTR]
                )
            enter(inner)

        self.output.push_tx = entered

    def outside_the_graph(self) -> Hashable:
        """Return the modes, and how much Dynamo has noted down to do outside the graph or has assumed."""
        output, effects = self.output, self.output.side_effects
        notes = output.random_calls, output.backward_state, output.root_tx.debug_locals, output.register_finalizer_fns
        return (
            modes(output),
            self.unguarded.assumed,
            *map(len, (*notes, effects.tensor_hooks, effects.save_for_backward)),
        )

    def _inline(self, tx: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> VariableTracker:
        is_method = args and indexed.is_method_of(function, args[0].unwrap())
        indices = list(filter(self._is_own_index, (*args, *kwargs.values()))) if is_method else []
        if indices and (route := self._route(args[0], indices[0])):
            return self.run_indexed(indexed.IndexedCall(function, args, kwargs, indices, route), tx)
        return type(tx).inline_user_function_return(tx, function, args, kwargs, **options)

    def _load_attribute(self, handler: Callable[[Any, Any], None], tx: Any, instruction: Any) -> None:
        subscript = Subscript.at(tx, instruction) if self._open else None
        index = subscript.index(tx) if subscript and holds_attributes_only(tx.stack[-1].realize()) else None
        route = self._route(tx.stack[-1], index) if self._is_own_index(index) else None
        if subscript is None or route is None:
            return handler(tx, instruction)
        function, args = subscript.as_call(tx, index)
        return subscript.go_on(tx, self.run_indexed(indexed.IndexedCall(function, args, {}, [index], route), tx))

    def _route(self, owner: VariableTracker, index: Any) -> indexed.Route | None:
        """Return how the layer that has this index got the object, if an indexed call on it may begin here."""
        if self._is_in_indexed_call or self.output.current_tracer is not self.output.root_tracer:
            return None
        start = next(start for start in reversed(self._open) if start.under(index.source))
        return indexed.Route.to(owner.unwrap(), start.arguments, self.mutations)

    def _is_own_index(self, value: Any) -> bool:
        return indexed.is_index(value) and any(start.under(value.source) for start in self._open)

    def run_indexed(self, call: indexed.IndexedCall, tx: Any) -> VariableTracker:
        self._is_in_indexed_call = True
        self._indices_to_guard += call.indices.values()
        try:
            result = call.run(tx, self.mutations)
        except exc.ObservedException:
            self._start_over(tx)
        finally:
            self._is_in_indexed_call = False
        self.indexed_calls.append(call)
        return result

    def _on_unclear_read(self, tx: Any, read: str) -> None:
        """Start over if a layer was copied, as its result has the layout of a traced one's and nothing else of it."""
        self.unclear_reads.append(read)
        if self._has_copied:
            self._start_over(tx, _NO_REUSE, read)

    def _start_over(self, tx: Any, note: str = _NO_INDEXED_CALLS, reason: str = "") -> NoReturn:
        """Have Dynamo capture the frame again, with no reuse, or with indexed calls as part of their layers."""
        reason = reason or "equal layers got unequal results for their indices"
        tx.speculation_log.clear()
        setattr(tx.speculation_log, note, reason)
        raise exc.RestartAnalysis(restart_reason=reason)
