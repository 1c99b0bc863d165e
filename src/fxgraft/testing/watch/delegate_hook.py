"""Seeing the real inputs of each delegate's block."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import fx

from fxgraft.observer import delegate_name

if TYPE_CHECKING:
    from fxgraft.observer import Block, Delegate
    from fxgraft.offload import Offload

Code = Callable[..., Sequence[Any]]


class DelegateHook:
    """While `listener` is set, it is called with the code and the inputs of each block that is about to run."""

    def __init__(self) -> None:
        self.listener: Callable[[Code, Sequence[Any]], None] | None = None

    def planted_in(self, offload: Offload) -> Offload:
        watched = copy.copy(offload)
        watched.delegates = tuple(_Spy(each, self) for each in offload.delegates)
        return watched


def as_given(block: Block) -> Block:
    """The block, with the user's own delegate."""
    return replace(block, delegate=block.delegate.delegate) if isinstance(block.delegate, _Spy) else block


class _Spy:
    def __init__(self, delegate: Delegate, spies: DelegateHook) -> None:
        self.delegate, self._spies, self.name = delegate, spies, delegate_name(delegate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.delegate, name)

    def supports(self, node: fx.Node) -> bool:
        return self.delegate.supports(node)

    def compile(self, graph_module: fx.GraphModule, example_inputs: list[Any]) -> Code:
        code = self.delegate.compile(graph_module, example_inputs)

        def watched(*inputs: Any) -> Sequence[Any]:
            if self._spies.listener is not None:
                self._spies.listener(code, inputs)
            return code(*inputs)

        return watched if callable(code) else code
