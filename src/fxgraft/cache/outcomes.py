"""How each model last started, kept in the cache for `fxgraft cache`. Nothing here imports torch."""

from __future__ import annotations

import json
from dataclasses import dataclass

from fxgraft.cache.store import Cache

KIND = "outcome"


@dataclass(frozen=True)
class LastStart:
    model: str
    outcome: str
    time: float


def note(cache: Cache, model: str, outcome: str) -> None:
    if cache.get(KIND, model) != (data := json.dumps([model, outcome]).encode()):  # Reading it renews its time.
        cache.put(KIND, model, data)


def noted(cache: Cache) -> list[LastStart]:
    """Return how each model last started, the latest first."""
    found = [(cache.read(entry), entry.last_used) for entry in cache.entries() if entry.kind == KIND]
    return [LastStart(*json.loads(data), time=time) for data, time in found if data is not None]  # type: ignore[misc]
