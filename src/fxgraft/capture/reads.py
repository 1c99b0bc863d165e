"""What a capture has read so far, and which of its sources gave one object."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Source
from torch.utils._ordered_set import OrderedSet

from fxgraft.capture import sources

_LOST = object()


class Reads:
    def __init__(self, output: Any, values: sources.Evaluator) -> None:
        self._output, self._values = output, values
        if not hasattr(output.root_tracer, "traced_sources"):
            _record_sources(output)
        self._all: list[Source] = []
        self._ways: dict[int, dict[str, int]] = {}
        self.aliases: list[tuple[Source, Source]] = []
        """A source, and the earlier one by which Dynamo knows the same object."""
        self.lost: list[Source] = []
        """Those that cannot be evaluated."""

    def all(self) -> list[Source]:
        """Return the sources in the order of reading, and bring the other attributes up to date."""
        traced, tracked = self._output.root_tracer.traced_sources, self._output.side_effects.id_to_variable
        new = list(itertools.islice(reversed(traced), len(traced) - len(self._all)))
        for source in reversed(new):
            if (identity := self.identity(source)) is None:
                self.lost.append(source)
            else:
                self._ways.setdefault(identity, {}).setdefault(source.name, len(self._all))
                first = tracked[identity].source if identity in tracked else None
                if first is not None and sources.unwrapped(first) != sources.unwrapped(source):
                    self.aliases.append((source, sources.unwrapped(first)))
            self._all.append(source)
        return self._all

    def evaluable(self) -> list[Source]:
        read, lost = self.all(), set(self.lost)
        return [source for source in read if source not in lost]

    def value(self, source: Source) -> Any:
        try:
            return self._values.value(source)
        except Exception:
            return _LOST

    def identity(self, source: Source) -> int | None:
        return None if (value := self.value(source)) is _LOST else id(value)

    def ways_to(self, value: Any) -> dict[str, int]:
        """Return the names of the sources that gave a value, each with its place in `all`."""
        self.all()
        return self._ways.get(id(value), {})


def _record_sources(output: Any) -> None:
    """Record the sources on torch 2.11, which does not. It first asks of each value whether it knows it already."""
    traced = output.root_tracer.traced_sources = OrderedSet[Source]()

    class Recording(SideEffects):
        def __contains__(self, item: Any) -> bool:
            if isinstance(asker := sys._getframe(1).f_locals.get("self"), VariableBuilder):
                traced.add(asker.source)
            return super().__contains__(item)

    output.side_effects.__class__ = Recording
