"""Sessions with weights embedded, which are made again when a weight changes.

One compiled graph serves every instance of a model, and one block every layer like it. So weights are embedded at the
first call that brings them, and each set of parameters has a session of its own for as long as it lives.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft.delegates.onnx.embed import convolution_inputs, embedded_session
from fxgraft.delegates.onnx.session import Provider, Session
from fxgraft.ops.write_watch import WriteWatch

log = logging.getLogger(__name__)

_MOST_CHANGES = 2
"""A tensor that changes more often is state and no weight, and is read live from then on."""


@dataclass
class _Entry:
    session: Session
    watches: dict[int, WriteWatch]
    """One for each embedded weight, by its position among the arguments."""
    changes: Counter[int]
    parameters: list[weakref.ref[torch.Tensor]]

    def changed(self, args: Sequence[Any]) -> list[int]:
        return [position for position, watch in self.watches.items() if watch.changed(args[position])]


class FrozenSessions:
    """Runs a block on a session that holds the current values of the weights among its arguments."""

    def __init__(
        self, model: bytes, weights: Sequence[int], providers: Sequence[Provider], threads: int | None
    ) -> None:
        self._model, self._weights, self._providers, self._threads = model, weights, providers, threads
        self._entries: dict[Hashable, _Entry] = {}
        self._parameters: list[int] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenSessions, (self._model, self._weights, self._providers, self._threads)

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        if self._parameters is None:
            self._parameters = [i for i in self._weights if isinstance(args[i], torch.nn.Parameter)]
        key = tuple([id(args[i]) for i in self._parameters])
        entry = self._entries.get(key)
        if entry is None or entry.changed(args):
            with self._lock:
                entry = self._entries.get(key)
                if entry is None or entry.changed(args):
                    changes = Counter() if entry is None else entry.changes + Counter(entry.changed(args))
                    entry = self._entries[key] = self._embed(key, args, self._parameters, changes)
        return entry.session(*args)

    def _embed(self, key: Hashable, args: Sequence[Any], parameters: Sequence[int], changes: Counter[int]) -> _Entry:
        # Comparing a weight at each call costs more than packing it saves, unless a convolution reads it.
        worth_comparing = convolution_inputs(self._model)
        steady = [i for i in self._weights if changes[i] <= _MOST_CHANGES]
        watches = {i: WriteWatch(args[i]) for i in steady if i in worth_comparing or WriteWatch.is_cheap_for(args[i])}
        if not all(i in watches for i in parameters):
            _warn_of_live_parameters()
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (sessions := owner()) is not None:
                sessions._entries.pop(key, None)

        session = embedded_session(self._model, args, watches.keys(), self._providers, self._threads)
        return _Entry(session, watches, changes, [weakref.ref(args[i], forget) for i in parameters])


@functools.cache
def _warn_of_live_parameters() -> None:
    log.warning(
        "frozen_weights reads some parameters live, unpacked: they keep changing, or their memory is mapped from a "
        "file or shared with another tensor or array. Those of copy.deepcopy(model) have memory of their own."
    )
