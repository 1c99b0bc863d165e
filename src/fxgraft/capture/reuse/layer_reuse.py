"""Capturing a repeated layer once.

The first call of a module is traced as usual, and its nodes and guards are kept as a template. A later module gets
copies of both if its whole state is equal, it would pass those guards, and its arguments are of the same kind. So the
graph and its guards are those that Dynamo would have made. The hooks replace methods on the objects of one capture; no
class or module of torch's is changed.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch._dynamo import config, exc
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.nn_module import UnspecializedBuiltinNNModuleVariable, UnspecializedNNModuleVariable
from torch._guards import Source

from fxgraft.capture import sources
from fxgraft.capture.guards import unguarded
from fxgraft.capture.reads import Reads
from fxgraft.capture.reuse import indexed
from fxgraft.capture.reuse.attribute_reads import AttributeReads
from fxgraft.capture.reuse.layer_calls import Arguments, NotReusable
from fxgraft.capture.reuse.mutations import Changes
from fxgraft.capture.reuse.template import Start, Template

_MOST_TEMPLATES = 12
_MOST_FAILURES = 3
"""For one class of module."""
_NO_INDEXED_CALLS, _NO_REUSE = "fxgraft_no_indexed_calls", "fxgraft_no_reuse"
"""Notes on Dynamo's speculation log, which outlives a restart of the capture."""


@dataclass
class Tally:
    """How the calls of one class of module were captured."""

    traced: int = 0
    reused: int = 0
    reason: str = ""
    """Why the last one that was traced could not be reused, or could not reuse an earlier one."""


class Reuse:
    """Watches one capture, from before it first reads the model. With a reason in `off`, every layer is traced."""

    def __init__(self, tx: Any, off: str | None) -> None:
        self._off = off or getattr(tx.speculation_log, _NO_REUSE, None)
        self.unclear_reads: list[str] = []
        self.attribute_reads = AttributeReads(self._on_unclear_read)
        self.tallies: dict[type, Tally] = {}
        self.output = tx.output
        self.values = sources.Evaluator(tx.f_locals, tx.f_globals)
        self.reads = Reads(self.output, self.values)
        self.missing_keys, self.inlined = unguarded.MissingKeys(), unguarded.Inlined()
        self.assumed = unguarded.Assumed(self.output)
        self.changes = Changes(self.output, _watch_calls)
        self._templates: dict[type, list[Template]] = {}
        self._failures: Counter[type] = Counter()
        self.indexed_calls: list[indexed.IndexedCall] = []
        self._open: list[Start] = []
        """The calls that are being traced to become templates, outermost first."""
        self._unguarded: list[Source] = []
        self._is_in_indexed_call = False
        self.output.fxgraft_reuse = self
        enter, indexing = self.output.push_tx, not hasattr(tx.speculation_log, _NO_INDEXED_CALLS)

        def entered(inner: Any) -> None:
            self.missing_keys.watch(inner)
            self.inlined.watch(inner)
            if not self._off:
                self.attribute_reads.watch(inner)
            if indexing and not self._off:
                inner.inline_user_function_return = functools.partial(self._inline, inner)
            enter(inner)

        self.output.push_tx = entered

    def _inline(self, tx: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> VariableTracker:
        if (
            self._open
            and args
            and not self._is_in_indexed_call
            and self.output.current_tracer is self.output.root_tracer
        ):
            start, owner = self._open[-1], args[0].unwrap()
            if indexed.is_method_of(function, owner) and any(each.unwrap() is owner for each in start.arguments.leaves):
                indices = [
                    each for each in (*args, *kwargs.values()) if indexed.is_index(each) and start.under(each.source)
                ]
                if indices:
                    return self.run_indexed(indexed.IndexedCall(function, args, kwargs, indices), tx)
        return type(tx).inline_user_function_return(tx, function, args, kwargs, **options)

    def run_indexed(self, call: indexed.IndexedCall, tx: Any) -> VariableTracker:
        self._is_in_indexed_call = True
        self._unguarded += call.indices.values()
        try:
            result = call.run(tx, self.changes)
        except exc.ObservedException:
            self._start_over(tx)
        finally:
            self._is_in_indexed_call = False
        self.indexed_calls.append(call)
        return result

    def _on_unclear_read(self, tx: Any, read: str) -> None:
        """A copied layer's result has the layout of a traced one's, and nothing else of it."""
        self.unclear_reads.append(read)
        if any(tally.reused for tally in self.tallies.values()):
            self._start_over(tx, _NO_REUSE, read)

    def _start_over(self, tx: Any, note: str = _NO_INDEXED_CALLS, reason: str = "") -> NoReturn:
        """Have Dynamo capture the frame again, with no reuse, or with indexed calls as part of their layers."""
        reason = reason or "equal layers got unequal results for their indices"
        tx.speculation_log.clear()
        setattr(tx.speculation_log, note, reason)
        raise exc.RestartAnalysis(restart_reason=reason)

    def call(self, tx: Any, module: Any, args: Any, kwargs: Any, trace: Callable[[], VariableTracker]) -> Any:
        if self._is_in_indexed_call:
            return trace()
        try:
            return self._call(tx, module, args, kwargs, trace)
        finally:
            while self._unguarded and not self._open:  # Only now, so that no template takes these for its own.
                self.output.guards.add(self._unguarded.pop().make_guard(GuardBuilder.CONSTANT_MATCH))

    def _obstacle(self, module: Any) -> str | None:
        if self.output.current_tracer is not self.output.root_tracer or module.source is None:
            return "it is called inside a checkpoint or another higher-order op"
        return self._off or ("it comes after control flow or a custom backward" if self.changes.lost_track else None)

    def _call(self, tx: Any, module: Any, args: Any, kwargs: Any, trace: Callable[[], VariableTracker]) -> Any:
        kind = type(module.value)
        tally = self.tallies.setdefault(kind, Tally())
        templates = self._templates.setdefault(kind, [])
        if (obstacle := self._obstacle(module)) is not None:
            tally.traced, tally.reason = tally.traced + 1, obstacle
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
            try:
                return stamp(tx)
            except NotReusable:
                self._start_over(tx)
        tally.traced, tally.reason = tally.traced + 1, reason
        if len(templates) == _MOST_TEMPLATES or self._failures[kind] >= _MOST_FAILURES:
            return trace()
        start = Start(self, tx, module, arguments)
        self._open.append(start)
        try:
            with config.patch(specialize_float=True):
                result = trace()
        finally:
            self._open.pop()
        try:
            if self.changes.lost_track:
                raise NotReusable("it has control flow or a custom backward")
            templates.append(Template(self, module, start, result))
        except NotReusable as error:
            self._failures[kind] += 1
            tally.reason = str(error)
        return result


def _watch_calls(variable: VariableTracker) -> None:
    variable.__class__ = _WATCHED.get(type(variable), type(variable))


def _watched(base: Any) -> type:
    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
        trace = functools.partial(base.call_function, self, tx, args, kwargs)
        return tx.output.fxgraft_reuse.call(tx, self, args, kwargs, trace)

    return type(base)(base.__name__, (base,), {"call_function": call_function})


_WATCHED: dict[type, type] = {
    each: _watched(each) for each in (UnspecializedNNModuleVariable, UnspecializedBuiltinNNModuleVariable)
}
