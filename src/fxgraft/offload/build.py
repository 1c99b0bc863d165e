"""Having delegates compile blocks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.fakes import untraced
from fxgraft.cache.store import Cache
from fxgraft.graph import edit
from fxgraft.graph.identity import identify
from fxgraft.graph.values import mode_of, value_of
from fxgraft.offload.block import CACHE, WEIGHT
from fxgraft.offload.extract import Cutout

log = logging.getLogger(__name__)

Code = Callable[..., Sequence[Any]]


class Builder:
    """Compiles each distinct block once. A failure is remembered too."""

    def __init__(self, weights: Collection[fx.Node], cache: Cache | None) -> None:
        self._weights, self._cache = weights, cache
        self._built: dict[Hashable, list[tuple[Sequence[Any], Code | Exception]]] = {}

    def __call__(self, cutout: Cutout) -> Code | Exception:
        module = cutout.block.graph
        identity, weights = identify(module), tuple(node in self._weights for node in cutout.inputs)
        earlier = self._built.setdefault((cutout.step.owner, identity.key, weights), [])
        for symbols, code in earlier:
            if fakes.carry_guards(mode_of(module.graph), symbols, identity.symbols):
                return code
        earlier.append((identity.symbols, self._compile(cutout, weights)))
        return earlier[-1][1]

    def _compile(self, cutout: Cutout, weights: Sequence[bool]) -> Code | Exception:
        copy = edit.working_copy(cutout.block.graph)
        module = fx.GraphModule(copy, copy.graph)
        module.meta[CACHE] = self._cache
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, is_weight in zip(placeholders, weights, strict=True):
            node.meta[WEIGHT] = is_weight
        assert cutout.block.delegate is not None
        with untraced():
            inputs = [_stand_in(value_of(node)) for node in placeholders]
            try:
                code = cutout.block.delegate.compile(module, inputs)
            except Exception as error:
                log.info("%s failed to compile a block", cutout.block.name, exc_info=True)
                return error
        return code if callable(code) else TypeError(f"compile must return a callable, not {type(code).__name__}")


def _stand_in(value: Any) -> Any:
    """Real zeros with the sizes and strides of the call being compiled. On a CPU they take no memory until written."""
    if not isinstance(value, torch.Tensor):
        hint = fakes.hint(value)
        return hint if hint is not None else {torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), 1)
    shape, strides = ([_stand_in(each) for each in numbers] for numbers in (value.shape, value.stride()))
    span = max(fakes.span(shape, strides), 1)
    if value.device.type == "cpu":
        memory = torch.from_numpy(np.zeros(span * value.itemsize, np.uint8)).view(value.dtype)
    else:
        memory = torch.zeros(span, dtype=value.dtype, device=value.device)
    return memory.as_strided(shape, strides).detach()
