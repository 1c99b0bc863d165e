"""`background=True`: a call with no code runs eagerly, while a copy of the process captures it into the cache.

The copy never runs the call. What it has stored is loaded like any warm start, so all its guards are checked here.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch

from fxgraft._torch import native, toolchain
from fxgraft.capture import global_state, isolation
from fxgraft.capture.call_parts import call_parts
from fxgraft.errors import headline
from fxgraft.frontend.start import Start
from fxgraft.frontend.start_log import StartLog
from fxgraft.ops import prepared_values
from fxgraft.runtime import forked
from fxgraft.runtime.forked import Finish, Forked

log = logging.getLogger(__name__)

Capture = Callable[[Callable[[Start | None], NoReturn]], NoReturn]
"""Runs in a copy, which it ends with the `Start` of its capture, or with None if a stored one serves."""

_MOST_WAITING = 4
_HEAD_START_SECONDS = 3.0
_UNCAPTURED = Start(warm=False, not_stored="Dynamo has given up on the call's own frame")


class Jobs:
    """Holds the background compiles of one `fg.compile`, its parts included."""

    def __init__(self) -> None:
        self.running: list[Forked] = []
        self.errors: list[BaseException] = []
        self._requests, self._request_ended = 0, threading.Condition()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Keep compiles from beginning during a block, if it is short. Whatever its priority, one slows eager calls."""
        with self._request_ended:
            self._requests += 1
        try:
            yield
        finally:
            with self._request_ended:
                self._requests -= 1
                self._request_ended.notify_all()

    def let_requests_end(self) -> None:
        with self._request_ended:
            self._request_ended.wait_for(lambda: not self._requests, _HEAD_START_SECONDS)

    @functools.cached_property
    def folder(self) -> tempfile.TemporaryDirectory[str]:
        """Return where compiled code is handed over if the backend has no cache."""
        return tempfile.TemporaryDirectory(prefix="fxgraft-", ignore_cleanup_errors=True)

    def wait(self) -> None:
        while running := [job for job in self.running if job.is_running]:
            running[-1].wait()
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]


class Background:
    """Decides which calls of one model get a compile of their own, and reports the `Start` of each."""

    def __init__(self, jobs: Jobs, start_log: StartLog) -> None:
        self.jobs, self._log = jobs, start_log
        self._by_kind: dict[Hashable, Forked] = {}
        self._failed: set[Hashable] = set()
        self._tries: Counter[Hashable] = Counter()
        self._learned: Any = None
        """The sizes that Dynamo has seen, from which it learns those that vary."""
        self._is_on, self._is_at_limit = True, False
        self._ended = self._looked_for = 0
        """How many copies have ended: by now, and when the cache was last read."""
        self._stored = self._loaded = 0
        """How many captures they have stored, and how many of those this process has loaded."""
        self._finish: Finish | None = None
        """Set in a copy only."""

    @property
    def is_copy(self) -> bool:
        return self._finish is not None

    def has_stored_more(self) -> bool:
        """Return whether a copy has ended since this was last asked."""
        earlier, self._looked_for = self._looked_for, self._ended
        return earlier != self._looked_for

    def take_reported(self) -> bool:
        """Return whether a capture that is being loaded is a copy's, and so has its `Start` already."""
        is_reported = self._loaded < self._stored
        self._loaded += is_reported
        return is_reported

    def stop_if_copy(self, start: Start | None = _UNCAPTURED) -> None:
        if self.is_copy:
            self._hand_over(start)

    def takes_calls(self, obstacle: str | None) -> bool:
        """Return whether calls may go on during a compile. After a reason why not, they wait for good."""
        if self._is_on and (obstacle := obstacle or forked.obstacle()):
            self._turn_off(obstacle)
        return self._is_on and global_state.is_ordinary()

    def has_tried(self, kind: Hashable) -> bool:
        """Return whether a compile for such a call is under way, or has failed."""
        return kind in self._failed or (kind in self._by_kind and self._by_kind[kind].is_running)

    def start(self, kind: Hashable, capture: Capture) -> Forked | None:
        """Have a copy of the process call `capture`, unless this is not the time for it. Then a later call will."""
        self.jobs.running = [job for job in self.jobs.running if job.is_running]
        self._by_kind = {known: job for known, job in self._by_kind.items() if job.is_running}
        if max(self._stored + len(self._failed), self._tries[kind]) >= global_state.recompile_limit():
            self._at_limit()
            return None
        if len(self._by_kind) >= _MOST_WAITING:
            return None
        with isolation.between_compiles() as is_free, prepared_values.lock:
            if not is_free:
                return None
            toolchain.wait()
            work, done = functools.partial(self._work, capture), functools.partial(self._done, kind)
            try:
                job = self._by_kind[kind] = Forked(work, self._when_due, done)
            except OSError as error:
                self._turn_off(f"the process could not be forked: {error}")
                return None
        self._tries[kind] += 1
        self.jobs.running.append(job)
        return job

    def _when_due(self) -> Any:
        self.jobs.let_requests_end()
        return self._learned

    def _work(self, capture: Capture, learned: Any, finish: Finish) -> NoReturn:
        self._finish = finish
        native.build.cache_clear()  # The threads of builds under way are not in the copy.
        isolation.adopt_copy(learned)
        try:
            capture(self._hand_over)
        except Exception as error:
            finish(isolation.cause_of(error))

    def _hand_over(self, start: Start | None) -> NoReturn:
        assert self._finish is not None
        self._finish((start, isolation.sizes_seen()))

    def _done(self, kind: Hashable, outcome: Any) -> None:
        if isinstance(outcome, BaseException):
            self._failed.add(kind)
            self.jobs.errors.append(outcome)
            reason = f"its compile in the background raised {headline(outcome)}"
            self._log.report(Start(warm=False, not_stored=reason, eager=reason))
            return
        start, self._learned = outcome
        self._ended += 1
        if start is not None and start.not_stored:
            self._turn_off(f"its capture cannot be handed over, as {start.not_stored}")
        elif start is not None:
            self._stored += 1
            self._log.report(replace(start, background=True))

    def _at_limit(self) -> None:
        if not self._is_at_limit:
            self._is_at_limit = True
            self._log.report_limit()

    def _turn_off(self, reason: str) -> None:
        if self._is_on:
            self._is_on = False
            log.warning(
                "Calls of %s wait for their compiles in spite of background=True, because %s", self._log.name, reason
            )


def kind_of(given: Mapping[str, Any], sizes_vary: bool) -> Hashable:
    """Return what calls that are likely to share a graph have in common. It only saves work; guards decide."""

    def number(value: int) -> int:
        return min(value, 2) if sizes_vary else value

    def described(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.requires_grad, *map(number, () if value.is_nested else value.shape)
        if type(value) in (bool, float, str):
            return repr(value)
        return number(value) if type(value) is int else type(value)

    parts = tuple((part.name, described(part.value)) for part in call_parts(given))
    return parts, str(global_state.modes()), getattr(given["model"], "training", None)
