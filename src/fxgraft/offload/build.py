"""Having delegates compile blocks."""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.cache.store import Cache
from fxgraft.graph import edit
from fxgraft.graph.identity import identify
from fxgraft.graph.meta import CACHE, WEIGHT
from fxgraft.graph.portable import PortableGraph
from fxgraft.graph.values import mode_of, value_of
from fxgraft.observer import Delegate, delegate_name
from fxgraft.offload.extract import Cutout

log = logging.getLogger(__name__)


class BlockCompiler:
    """This has the delegates compile each distinct block once, and remembers failures too."""

    def __init__(self, weights: Collection[fx.Node], cache: Cache | None) -> None:
        self._weights, self._cache = weights, cache
        self._built: dict[Hashable, list[tuple[Sequence[Any], BlockCode | Exception]]] = {}

    def __call__(self, cutout: Cutout) -> BlockCode | Exception:
        module = cutout.block.graph
        identity, weights = identify(module), tuple(node in self._weights for node in cutout.inputs)
        earlier = self._built.setdefault((cutout.step.owner, identity.key, weights), [])
        for symbols, code in earlier:
            if fakes.carry_guards(mode_of(module.graph), symbols, identity.symbols):
                return code
        earlier.append((identity.symbols, self._compile(cutout, weights)))
        return earlier[-1][1]

    def _compile(self, cutout: Cutout, weights: Sequence[bool]) -> BlockCode | Exception:
        copy = edit.working_copy(cutout.block.graph)
        module = fx.GraphModule(copy, copy.graph)
        for node, is_weight in zip(module.graph.find_nodes(op="placeholder"), weights, strict=True):
            node.meta[WEIGHT] = is_weight
        assert cutout.block.delegate is not None
        try:
            return BlockCode(cutout.block.delegate, module, self._cache)
        except Exception as error:
            log.info("%s failed to compile a block", cutout.block.name, exc_info=True)
            return error


class BlockCode:
    """Holds the `code` that a delegate has compiled. Unless that is `picklable`, a warm start compiles it again."""

    def __init__(self, delegate: Delegate, module: fx.GraphModule, cache: Cache | None) -> None:
        self.delegate, self._cache = delegate, cache
        self._graph = None if getattr(delegate, "picklable", False) else PortableGraph(module)
        module.meta[CACHE] = cache
        inputs = module.graph.find_nodes(op="placeholder")
        offered = [at for at, node in enumerate(inputs) if node.meta[WEIGHT] and hasattr(delegate, "pack")]
        with fakes.untraced():
            self.code = delegate.compile(module, [_stand_in(value_of(node)) for node in inputs])
        self.packs = [at for at in offered if inputs[at].meta.get(WEIGHT)]
        """The positions of the weights that the delegate is to pack."""
        if not callable(self.code):
            raise TypeError(f"compile must return a callable, not {type(self.code).__name__}")

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.code(*args)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self._graph is None:
            return object.__new__, (BlockCode,), vars(self)
        if not self._graph.can_be_rebuilt:
            raise Unkeyable(f"a block of {delegate_name(self.delegate)} takes a symbolic number that is no size")
        return _compiled_again, (self.delegate, self._graph, self._cache)


def _compiled_again(delegate: Delegate, graph: PortableGraph, cache: Cache | None) -> BlockCode:
    return BlockCode(delegate, graph.module(), cache)


def _stand_in(value: Any) -> Any:
    """Return real zeros with the sizes and strides of this call. On a CPU they take no memory until written."""
    if not isinstance(value, torch.Tensor):
        hint = fakes.hint(value)
        return hint if hint is not None else {torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), 1)
    shape, strides = ([_stand_in(number) for number in numbers] for numbers in (value.shape, value.stride()))
    span = max(fakes.span(shape, strides), 1)
    if value.device.type == "cpu":
        memory = torch.from_numpy(np.zeros(span * value.itemsize, np.uint8)).view(value.dtype)
    else:
        memory = torch.zeros(span, dtype=value.dtype, device=value.device)
    return memory.as_strided(shape, strides).detach()
