"""A block whose weights are embedded in a session, unless they change at every call."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft.delegates.onnx.embed import embedded_session
from fxgraft.delegates.onnx.session import Provider, Session
from fxgraft.graph import OpSet

_MOST_WASTED = 3
"""How many sessions in a row may be made for a single call, before a call with new weights reads them live."""
_LOOKUPS = OpSet(["aten::embedding", "aten::index", "aten::index_select", "aten::select", "aten::slice"])


def gains_by_embedding(weight: fx.Node) -> bool:
    """Return False for a table of which only parts are read, since a copy of it would make nothing faster."""
    return not all(_LOOKUPS.matches(user) and user.args[0] is weight for user in weight.users)


class Freezable:
    """Runs a block on live weights, and makes its versions in which the arguments at `positions` are constants."""

    def __init__(
        self, model: bytes, positions: Sequence[int], providers: Sequence[Provider], threads: int | None
    ) -> None:
        self._model, self._positions, self._providers, self._threads = model, positions, providers, threads
        self._wasted: Counter[tuple[str, ...]] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Freezable, (self._model, self._positions, self._providers, self._threads)

    @functools.cached_property
    def _live(self) -> Session:
        return Session(self._model, self._providers, self._threads)

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        return self._live(*args)

    def frozen(self, names: tuple[str, ...]) -> Callable[..., list[torch.Tensor]]:
        """Return the version for one state of the weights with these names. It embeds them as a call brings them."""
        self._wasted[names] += 1
        session, is_first = None, True

        def run(*args: Any) -> list[torch.Tensor]:
            nonlocal session, is_first
            if not is_first:
                self._wasted[names] = 0
            is_first = False
            if session is None and self._wasted[names] <= _MOST_WASTED:
                session = embedded_session(self._model, args, self._positions, self._providers, self._threads)
            return (session or self._live)(*args)

        return run
