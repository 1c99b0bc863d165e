"""Seeing the real inputs of each delegate's block."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxgraft.observer import Block, Code, Delegate, delegate_name
from fxgraft.offload import Offload


class DelegateHook:
    """The hook calls `listener`, while it is set, with the code and the inputs of each block that is about to run."""

    def __init__(self) -> None:
        self.listener: Callable[[Code, Sequence[Any]], None] | None = None

    def installed_in(self, offload: Offload) -> Offload:
        watched = copy.copy(offload)
        watched.delegates = tuple(_HookedDelegate(delegate, self) for delegate in offload.delegates)
        return watched


def as_given(block: Block) -> Block:
    """Return the block, with the user's own delegate."""
    return replace(block, delegate=block.delegate.delegate) if isinstance(block.delegate, _HookedDelegate) else block


class _HookedDelegate:
    def __init__(self, delegate: Delegate, hook: DelegateHook) -> None:
        self.delegate, self._hook, self.name = delegate, hook, delegate_name(delegate)
        if pack := getattr(delegate, "pack", None):
            self.pack = lambda watched, weights: self._watched(pack(watched.args[0], weights))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.delegate, name)

    def supports(self, node: fx.Node) -> bool:
        return self.delegate.supports(node)

    def compile(self, graph_module: fx.GraphModule, example_inputs: list[Any]) -> Code:
        return self._watched(self.delegate.compile(graph_module, example_inputs))

    def _watched(self, code: Code) -> Code:
        return functools.partial(self._run, code) if callable(code) else code

    def _run(self, code: Code, *inputs: Any) -> Sequence[Any]:
        if self._hook.listener is not None:
            self._hook.listener(code, inputs)
        return code(*inputs)
