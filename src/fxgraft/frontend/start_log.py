"""Telling how a model's calls came to run: in `fg.starts`, in the log, and in the cache for `fxgraft cache why`."""

from __future__ import annotations

import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from fxgraft.cache import outcomes
from fxgraft.cache.store import Cache
from fxgraft.capture.global_state import recompile_limit
from fxgraft.frontend.start import Start
from fxgraft.frontend.warm import AWAITS_BACKWARD
from fxgraft.observer import GraphBreak

log = logging.getLogger(__name__)


class _Call(threading.local):
    position: int | None = None
    """Where in `starts` this thread's call is, if it has a start."""


class StartLog:
    """Writes the starts of the model or part `name` into `starts`, which the parts of one model share."""

    def __init__(self, name: str, part: str, starts: list[Start], cache: Cache | None) -> None:
        self.name, self._part, self.starts, self._cache = name, part, starts, cache
        self._awaited: Counter[int] = Counter()
        """For each start, how many of its captures will be stored when their backward graphs are compiled."""
        self._call = _Call()

    def begin_call(self) -> None:
        self._call.position = None

    def report(self, start: Start) -> None:
        start = replace(start, part=self._part)
        falls_back = start.eager or start.no_shortcuts or start.not_general
        is_news = falls_back and all(seen.outcome != start.outcome for seen in self.starts)
        self._call.position = len(self.starts)
        self.starts.append(start)
        self._tell(start, logging.WARNING if is_news else logging.INFO)

    def report_limit(self, subject: str = "the model") -> None:
        """Report that the model, or a function after a graph break, will not be compiled again."""
        setting = f"torch._dynamo.config.recompile_limit is {recompile_limit()}"
        reason = f"{subject} has reached the recompile limit ({setting})"
        self.report(Start(warm=False, not_stored=reason, eager=f"{reason}, and no compiled version serves this call"))

    def amend(self, misses: Sequence[str], obstacle: str | None) -> None:
        """Count the capture of a frame after a graph break toward the present call's start."""
        if (position := self._call.position) is None:
            self.report(Start(False, misses, obstacle))
            return
        old = self.starts[position]
        obstacle = (old.not_stored != AWAITS_BACKWARD and old.not_stored) or obstacle or old.not_stored
        start = self.starts[position] = replace(old, warm=False, misses=old.misses or misses, not_stored=obstacle)
        if start != old and self._cache is not None:
            self._tell(start, logging.INFO)

    def add_break(self, found: GraphBreak) -> None:
        """Add the graph break that a stored capture ends in to the present call's start."""
        if (position := self._call.position) is not None:
            start = self.starts[position]
            self.starts[position] = replace(start, graph_breaks=[*start.graph_breaks, found])

    def saving(self, save: Callable[[Callable[[str | None], None]], str | None], is_later: bool) -> str | None:
        """Return what `save` does. It is given what to call once a capture that awaits its backward graph is stored."""
        position = self._call.position if is_later and self._call.position is not None else len(self.starts)
        obstacle = save(functools.partial(self._at_backward, position))
        self._awaited[position] += obstacle == AWAITS_BACKWARD
        return obstacle

    def _at_backward(self, position: int, obstacle: str | None) -> None:
        self._awaited[position] -= 1
        if self.starts[position].not_stored == AWAITS_BACKWARD and (obstacle or not self._awaited[position]):
            self.starts[position] = replace(self.starts[position], not_stored=obstacle)

    def _tell(self, start: Start, level: int) -> None:
        log.log(level, "%s: %s", self.name, start)
        if self._cache is not None:
            outcomes.note(self._cache, self.name, start.outcome)
