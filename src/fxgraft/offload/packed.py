"""A delegate's `pack`: a block's code for its real weights, kept as `fg.prepare`'s values are.

One compiled graph serves every instance of a model, and one block every layer like it. So weights are packed at the
first call that brings them, and the result lasts until one of them changes or is freed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import storages
from fxgraft.graph.meta import WEIGHT_NAME
from fxgraft.observer import Code, delegate_name
from fxgraft.offload.build import BlockCode
from fxgraft.ops import prepared_values
from fxgraft.ops.write_watch import WatchGroup


def at_site(block: BlockCode, inputs: Sequence[fx.Node]) -> Code:
    """Return what runs a block at the place where it has these inputs."""
    return Packed(block, _distinct(inputs[at].meta[WEIGHT_NAME] for at in block.packs)) if block.packs else block


class Packed(prepared_values.Holder):
    """Runs a block on what its delegate has made of the weights among the arguments, as they are now."""

    def __init__(self, block: BlockCode, names: Sequence[str]) -> None:
        super().__init__()
        self._block, self._names = block, names

    def __call__(self, *args: Any) -> Sequence[Any]:
        weights = [args[at] for at in self._block.packs]
        known = self.shortcuts.get(storages.places(weights))
        code = known[1] if known is not None and known[0].is_unchanged(weights) else self._look_up(weights)
        return code(*args)

    def _look_up(self, weights: Sequence[Tensor]) -> Code:
        with prepared_values.lock:
            self.keep(entry := prepared_values.current(self._block, weights, self._pack))
            watches = WatchGroup(list(enumerate(entry.watches or ())), weights)
            self.shortcuts[storages.places(weights)] = watches, entry.value
            return entry.value

    def _pack(self, *weights: Tensor) -> Code:
        delegate: Any = self._block.delegate
        code = delegate.pack(self._block.code, dict(zip(self._names, weights, strict=True)))
        if not callable(code):
            raise TypeError(f"The pack of {delegate_name(delegate)} must return a callable, not {type(code).__name__}")
        return code

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self._block, self._names)


def _distinct(names: Iterable[str]) -> list[str]:
    """Tell apart equal names, which a function has that calls two models."""
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
