"""Choosing among the kernels of an op, on the arguments of its first real call.

Nothing is made up, since only the caller knows which indices or lengths a kernel can take.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft import ops
from fxgraft._torch import fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import effects
from fxgraft.graph.values import describe, value_of
from fxgraft.ops.kernels import key_of_call
from fxgraft.runtime.cache import Cache
from fxgraft.runtime.choices import Choice, Trials, choose, timed
from fxgraft.runtime.code_digest import code_digest

NAMESPACE = "fxgraft_tuned"


class Watcher:
    """A compiled graph's interest in choices, for as long as the graph holds on to this."""

    def __init__(self, cache: Cache | None, report: Callable[[Choice], None]) -> None:
        self.cache, self.report = cache, report


class Contest:
    """A twin of an op that runs the fastest of the kernels that apply, by the rough sizes of its arguments."""

    def __init__(self, op: ops.Op) -> None:
        self.op, self._reference = op, op.reference
        self._winners: dict[Hashable, ops.Kernel] = {}
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

        @functools.wraps(op.reference)
        def run(*args: Any, **kwargs: Any) -> Any:
            return self._run(args, kwargs)

        name = f"{NAMESPACE}::{op.name.replace('::', '__').replace('.', '__')}"
        written = [each.name for each in op.schema.parameters if each.written]
        self.twin = ops.op(name, mutates=written, fake=op.overload, tags=op.overload.tags)(run)

    @staticmethod
    def of(op: ops.Op, watcher: Watcher) -> Contest:
        with _lock:
            contest = _contests.get(op.name)
            if contest is None or contest._reference is not op.reference:
                contest = _contests[op.name] = Contest(op)
            if watcher not in contest._watchers:
                contest._watchers.add(watcher)
                contest._winners = {}  # The next call looks its choice up again, and so reports it.
            return contest

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self.op.schema.values(args, kwargs)
        device = key_of_call(values)
        kernels = tuple(
            each
            for each in reversed(self.op.kernels)
            if each.serves(device) and (each.when is None or each.when(*args, **kwargs))
        )
        if len(kernels) < 2 or torch.are_deterministic_algorithms_enabled():
            return kernels[0].function(*args, **kwargs) if kernels else self.op.overload(*args, **kwargs)
        key = kernels, *map(_roughly, values)
        winner = self._winners.get(key)
        if winner is None:
            winner = self._winners[key] = self._choose(kernels, values)
        return winner.function(*args, **kwargs)

    def _choose(self, kernels: Sequence[ops.Kernel], values: list[Any]) -> ops.Kernel:
        if effects.has_other_ranks() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return kernels[0]
        shown = [describe(each) for each in values if isinstance(each, torch.Tensor)]
        site = f"{self.op.name}({', '.join(shown)})"
        candidates = str([(each.name, each.device, code_digest(each.function)) for each in kernels])
        with _lock:
            watchers = list(self._watchers) or [Watcher(None, lambda choice: None)]
        gpus = {each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda}
        with torch.random.fork_rng(gpus):
            for watcher in watchers:
                choice = choose(site, candidates, lambda: self._trials(kernels, values, gpus), watcher.cache)
                watcher.report(choice)
        return next(each for each in kernels if each.name == choice.kernel)

    def _trials(self, kernels: Sequence[ops.Kernel], values: list[Any], gpus: set[torch.device]) -> Trials:
        """What the op writes is a copy, which each trial finds as the caller passed it."""
        schema = self.op.schema
        copies = [
            fakes.tree_map_only(torch.Tensor, _copy, value) if each.written else value
            for each, value in zip(schema.parameters, values, strict=True)
        ]
        pairs = list(zip(schema.written(copies), schema.written(values), strict=True))

        def trial(kernel: ops.Kernel) -> float:
            for copy, original in pairs:
                copy.copy_(original)
            return timed(lambda: schema.call(kernel.function, copies), gpus)

        return {each.name: functools.partial(trial, each) for each in kernels}


_contests: dict[str, Contest] = {}
_lock = threading.RLock()


def enter(node: fx.Node, watcher: Watcher) -> None:
    """Sends a call to its op's twin, if there may be a choice and running it again can do no harm.

    Any kernel may hold a collective, and ranks that ran different ones, or one more often, would wait for ever.
    """
    op = ops.lookup(node.target) if isinstance(node.target, OpOverload) else None
    if op is None or effects.is_ordered(node) or effects.has_other_ranks():
        return
    device = key_of_call(fx.node.map_arg([*node.args, *node.kwargs.values()], value_of))
    has_result = op.schema.results or any(each.written for each in op.schema.parameters)
    if has_result and sum(each.serves(device) for each in op.kernels) > 1:
        node.target = Contest.of(op, watcher).twin.overload


def original(name: str) -> ops.Op | None:
    """The op whose twin has this name."""
    return next((each.op for each in list(_contests.values()) if each.twin.name == name), None)


def _roughly(value: Any) -> Hashable:
    return (value.dtype, *map(int.bit_length, value.shape)) if isinstance(value, torch.Tensor) else None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
