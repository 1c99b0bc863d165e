"""Capturing a repeated layer once.

The first call of a module is traced as usual, and its nodes and guards are kept as a template. A later module gets
copies of both if its whole state is equal, it would pass those guards, and its arguments are of the same kind. So the
graph and its guards are those that Dynamo would have made. The hooks replace methods on the objects of one capture; no
class or module of torch's is changed.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.nn_module import UnspecializedBuiltinNNModuleVariable, UnspecializedNNModuleVariable

from fxgraft.capture.reuse.layer_calls import Arguments, NotReusable
from fxgraft.capture.reuse.template import Template
from fxgraft.capture.reuse.watched import CallStart, WatchedCapture

_MOST_TEMPLATES = 12
_MOST_FAILURES = 3
"""For one class of module."""


@dataclass
class Tally:
    """Counts how the calls of one class of module were captured."""

    traced: int = 0
    reused: int = 0
    reason: str = ""
    """Why the last one that was traced could not be reused, or could not reuse an earlier one."""


class Reuse(WatchedCapture):
    """Keeps templates of the modules that one capture calls, and copies them where they fit."""

    def __init__(self, tx: Any, off: str | None) -> None:
        super().__init__(tx, off, _watch_calls)
        self.tallies: dict[type, Tally] = defaultdict(Tally)
        self._templates: dict[type, list[Template]] = defaultdict(list)
        self._failures: Counter[type] = Counter()
        self.output.fxgraft_reuse = self

    def call(self, tx: Any, module: Any, args: Any, kwargs: Any, trace: Callable[[], VariableTracker]) -> Any:
        if self._is_in_indexed_call:
            return trace()
        try:
            return self._call(tx, module, args, kwargs, trace)
        finally:
            while self._indices_to_guard and not self._open:  # Only now, so that no template takes these for its own.
                self.output.guards.add(self._indices_to_guard.pop().make_guard(GuardBuilder.CONSTANT_MATCH))

    def _obstacle(self, module: Any) -> str | None:
        if self.output.current_tracer is not self.output.root_tracer or module.source is None:
            return "it is called inside a checkpoint or another higher-order op"
        return self._off or ("it comes after control flow or a custom backward" if self.mutations.lost_track else None)

    def _call(self, tx: Any, module: Any, args: Any, kwargs: Any, trace: Callable[[], VariableTracker]) -> Any:
        kind = type(module.value)
        tally, templates = self.tallies[kind], self._templates[kind]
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
            self._has_copied = True
            try:
                return stamp(tx)
            except NotReusable:
                self._start_over(tx)
        tally.traced, tally.reason = tally.traced + 1, reason
        if len(templates) == _MOST_TEMPLATES or self._failures[kind] >= _MOST_FAILURES:
            return trace()
        start = CallStart(self, tx, module, arguments)
        self._open.append(start)
        try:
            with config.patch(specialize_float=True):
                result = trace()
        finally:
            self._open.pop()
        try:
            if self.mutations.lost_track:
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
    base: _watched(base) for base in (UnspecializedNNModuleVariable, UnspecializedBuiltinNNModuleVariable)
}
