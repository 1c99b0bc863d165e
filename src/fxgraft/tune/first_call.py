"""Choosing among the kernels of an op, on the arguments of its first real call.

A kernel is picked only if its results agree with the reference's.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft import ops
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.code_digest import code_digest
from fxgraft.errors import headline
from fxgraft.graph import effects
from fxgraft.graph.values import describe, value_of
from fxgraft.ops.kernels import key_of_call
from fxgraft.tune.trials import Bench, Trials, timed

log = logging.getLogger(__name__)

NAMESPACE = "fxgraft_tuned"
_LARGEST_TILE = 64


class Twin:
    """An op that runs the fastest of another's right kernels that apply, by the rough sizes of its arguments."""

    def __init__(self, op: ops.Op) -> None:
        self._original, self._reference = op, op.reference
        self._winners: dict[Hashable, ops.Kernel] = {}
        self._rankings: dict[Hashable, list[ops.Kernel]] = {}
        self._autotuners: weakref.WeakSet[Any] = weakref.WeakSet()

        @functools.wraps(op.reference)
        def run(*args: Any, **kwargs: Any) -> Any:
            return self._run(args, kwargs)

        name = f"{NAMESPACE}::{op.name.replace('::', '__').replace('.', '__')}"
        written = [each.name for each in op.schema.parameters if each.written]
        self.op = ops.op(name, mutates=written, fake=op.overload, tags=op.overload.tags)(run)

    @staticmethod
    def of(named: object, autotuner: Any) -> Twin:
        """Return the twin of an op, which asks `autotuner` from now on too."""
        op = ops.lookup(named)
        if op is None:
            raise LookupError(f"{named} is not registered")
        with _lock:
            twin = _twins.get(op.name)
            if twin is None or twin._reference is not op.reference:
                twin = _twins[op.name] = Twin(op)
            if autotuner not in twin._autotuners:
                twin._autotuners.add(autotuner)
                twin._winners, twin._rankings = {}, {}  # The next call looks its choice up, and reports it.
            return twin

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self._original.schema.values(args, kwargs)
        device = key_of_call(values)
        kernels = tuple(
            each
            for each in reversed(self._original.kernels)
            if each.serves(device) and (each.when is None or each.when(*args, **kwargs))
        )
        if len(kernels) < 2 or torch.are_deterministic_algorithms_enabled():
            return kernels[0].function(*args, **kwargs) if kernels else self._original.overload(*args, **kwargs)
        key = kernels, *map(_kind_of, values)
        winner = self._winners.get(key)
        if winner is None:
            winner = self._winners[key] = self._choose(kernels, values)
        return winner.function(*args, **kwargs)

    def _choose(self, kernels: Sequence[ops.Kernel], values: list[Any]) -> ops.Kernel:
        """The fastest kernel for sizes of this magnitude that is right on these values; failing that, the usual one."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if effects.has_other_ranks() or is_capturing or not self._original.has_reference_for(values):
            return kernels[0]
        shown = [describe(value) for value in values if isinstance(value, torch.Tensor)]
        site = f"{self._original.name}({', '.join(shown)})"
        bench = functools.cache(lambda: Bench(self._original, values))
        try:
            key = kernels, *map(_roughly, values)
            if key not in self._rankings:
                self._rankings[key] = self._time(site, kernels, bench)
            right = next((kernel for kernel in self._rankings[key] if bench().passes(kernel)), None)
        except Exception as error:
            log.warning("%s is not tuned, as its reference raised %s", site, headline(error))
            return kernels[0]
        if right is None:
            log.warning("%s is not tuned, as no kernel agrees with its reference", site)
        return right or kernels[0]

    def _time(self, site: str, kernels: Sequence[ops.Kernel], bench: Callable[[], Bench]) -> list[ops.Kernel]:
        """The kernels that were right in every trial: the winner, and then the others from the fastest on."""
        codes = [(kernel.name, kernel.device, code_digest(kernel.function)) for kernel in kernels]
        candidates = f"{site} {codes} {code_digest(self._reference)}"

        def trials() -> Trials:
            return {kernel.name: functools.partial(_trial, bench(), kernel) for kernel in kernels}

        with _lock:
            autotuners = list(self._autotuners)
        if not autotuners:
            return list(kernels)
        *_, choice = [autotuner.choose(site, candidates, trials) for autotuner in autotuners]
        timed_kernels = [kernel for kernel in kernels if kernel.name in choice.seconds]
        return sorted(timed_kernels, key=lambda kernel: (kernel.name != choice.kernel, choice.seconds[kernel.name]))


def _trial(bench: Bench, kernel: ops.Kernel) -> float | None:
    return bench.measure(kernel, lambda call: timed(call, bench.gpus))


_twins: dict[str, Twin] = {}
_lock = threading.RLock()


def has_choice(node: fx.Node) -> bool:
    """Return whether a call may have several kernels, and running it again can do no harm.

    Any kernel may hold a collective, and ranks that ran different ones, or one more often, would wait for ever.
    """
    op = ops.lookup(node.target) if isinstance(node.target, OpOverload) else None
    if op is None or effects.is_ordered(node) or effects.has_other_ranks():
        return False
    device = key_of_call(fx.node.map_arg([*node.args, *node.kwargs.values()], value_of))
    has_result = op.schema.results or any(each.written for each in op.schema.parameters)
    return bool(has_result) and sum(kernel.serves(device) for kernel in op.kernels) > 1


def original_name(name: str) -> str:
    """Return the name of the op whose twin has this name, or else the name itself."""
    return next((original for original, twin in list(_twins.items()) if twin.op.name == name), name)


def _roughly(value: Any) -> Hashable:
    return (value.dtype, *map(int.bit_length, value.shape)) if isinstance(value, torch.Tensor) else None


def _kind_of(value: Any) -> Hashable:
    """What a kernel's bugs tend to go by: flags, layouts, and how a size divides into tiles. It has few values."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout is torch.strided and value.is_contiguous(), *map(_kind_of, value.shape)
    if isinstance(value, int):
        return value.bit_length(), value % _LARGEST_TILE
    if isinstance(value, (list, tuple)):
        return tuple(map(_kind_of, value))
    return (value == 0, value == 1) if isinstance(value, (float, complex)) else value
