"""Giving compiled code its prepared weights at each call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxgraft._torch import storages
from fxgraft.ops import prepared_values
from fxgraft.ops.write_watch import WatchGroup
from fxgraft.passes.hoist import Hoisted


class PreparedInputs(prepared_values.Holder):
    """Finds the prepared tensors for a call's inputs, and prepares those whose weights are new or have changed."""

    def __init__(self, hoisted: Sequence[Hoisted]) -> None:
        super().__init__()
        self.hoisted = hoisted
        self.positions = sorted({position for step in hoisted for position in step.weights})
        self._pick = operator.itemgetter(*self.positions, *self.positions[:1]) if self.positions else lambda _: ()

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        weights = self._pick(inputs)
        known = self.shortcuts.get(storages.places(weights))
        return known[1] if known is not None and known[0].is_unchanged(weights) else self._look_up(inputs)

    def _look_up(self, inputs: Sequence[Any]) -> list[Tensor]:
        values, watches = [], []
        with prepared_values.lock:
            for step in self.hoisted:
                entry = prepared_values.current(step.recipe, [inputs[at] for at in step.weights], step.recipe.run)
                self.keep(entry)
                values += entry.value[0]
                watched = enumerate(zip(step.weights, entry.watches or (), strict=True))
                watches += [(self.positions.index(at), watch) for n, (at, watch) in watched if n not in entry.released]
            weights = self._pick(inputs)
            self.shortcuts[storages.places(weights)] = WatchGroup(watches, weights), values
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedInputs, (self.hoisted,)
