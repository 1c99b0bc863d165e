"""Watching each call of `fg.compile`: what falls back is reported, and it raises without a required rule."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fxgraft.backend import Backend
from fxgraft.frontend.start import Start
from fxgraft.frontend.start_log import StartLog
from fxgraft.observer import Observer
from fxgraft.runtime.graph_breaks import BreakWatch
from fxgraft.runtime.required import Requirement

log = logging.getLogger(__name__)


class Fallbacks:
    def __init__(self, start_log: StartLog, backend: Backend) -> None:
        self._log, self._starts = start_log, start_log.starts
        self._level = logging.WARNING if type(backend.observer) is Observer else logging.INFO  # A check has its report.
        self._requirement = Requirement(backend.required, self._why_eager) if backend.required else None

    def around(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make one call."""
        watch, earlier, has_returned = BreakWatch(), len(self._starts), False
        leave = self._requirement and self._requirement.enter()
        try:
            result, has_returned = run(*args, **kwargs), True
        finally:
            if watch.has_news() or len(self._starts) != earlier:
                for subject in watch.at_limit():
                    self._log.report_limit(subject)
                self._report(watch, earlier)
            if leave:
                leave(has_returned)
        return result

    def _report(self, watch: BreakWatch, earlier: int) -> None:
        """Add the call's graph breaks to its `Start`, and log those that are new."""
        stored = [found for start in self._starts[earlier:] for found in start.graph_breaks]
        if not (breaks := list({found.where: found for found in (*stored, *watch.breaks())}.values())):
            return
        known = {found.where for start in self._starts[:earlier] for found in start.graph_breaks}
        for found in breaks:
            if found.where not in known:
                log.log(self._level, "%s has a %s", self._log.name, found)
        if len(self._starts) == earlier:
            self._starts.append(Start(warm=False, not_stored="a frame with a graph break runs eagerly"))
        self._starts[earlier] = replace(self._starts[earlier], graph_breaks=breaks)

    def _why_eager(self) -> str | None:
        return next((start.eager for start in reversed(self._starts) if start.eager), None)
