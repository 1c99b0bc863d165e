"""Running an op's kernels on copies of one real call, and holding each result against the reference's.

Integers are never made up, since only the caller knows which indices or lengths a kernel can take.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fxgraft import ops
from fxgraft._torch import fakes
from fxgraft.observer import Choice
from fxgraft.ops.comparing import FILLS, FilledEmpty, activations_among, agree, perturb_, spanned
from fxgraft.ops.schema import map_tensors, tensors_in

log = logging.getLogger(__name__)

_MOST_PERTURBED_BYTES = 256 << 20
"""A larger argument that is only read, such as a KV cache, is not copied."""

Timer = Callable[[Callable[[], Any]], float]
Trials = Mapping[str, Callable[[], float | None]]
"""For each candidate, a function that calls it and gives the seconds taken, or None if the result was wrong.

The first runs without tuning.
"""
Choose = Callable[[str, str, Callable[[], Trials], Collection[str]], Choice]
"""`Autotuner.choose`."""


def timed(call: Callable[[], Any], gpus: Collection[torch.device] = ()) -> float:
    """Return the seconds that a call takes, or with `gpus` the longest that it keeps one's stream busy.

    A GPU is timed by its own events, since waiting for it takes longer than many kernels do.
    """
    streams = list(map(torch.cuda.current_stream, gpus))
    starts = [stream.record_event(torch.cuda.Event(enable_timing=True)) for stream in streams]
    begin = time.perf_counter()
    call()
    seconds = time.perf_counter() - begin
    ends = [stream.record_event(torch.cuda.Event(enable_timing=True)) for stream in streams]
    for end in ends:
        end.synchronize()
    return max((start.elapsed_time(end) / 1e3 for start, end in zip(starts, ends, strict=True)), default=seconds)


class Bench:
    """A kernel's calls take turns between the caller's floats and perturbed ones, at the same addresses.

    So a remembered result shows. In its first call `torch.empty` is filled, so that unwritten output shows.
    """

    def __init__(self, op: ops.Op, values: list[Any]) -> None:
        tensors, written = tensors_in(values), op.schema.written(values)
        varied = [tensor for tensor in activations_among(tensors) if tensor.nbytes <= _MOST_PERTURBED_BYTES]
        copies = {id(tensor): (_empty_like(tensor), tensor) for tensor in (*written, *varied)}
        self.gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._schema, self._copies = op.schema, list(copies.values())
        self._varied = [copies[key][0] for key in dict.fromkeys(map(id, varied))]
        self._is_all_zero = not any(tensor.any() for tensor in varied)
        """As in a warm-up call, on which most wrong kernels are right."""
        self._values = map_tensors(lambda tensor: copies.get(id(tensor), [tensor])[0], values)
        self._calls: Counter[ops.Kernel] = Counter()
        self._expected = [map_tensors(torch.clone, self._run(op.reference, perturbed=False)[0])]
        try:
            self._expected.append(map_tensors(torch.clone, self._run(op.reference, perturbed=True)[0]))
        except Exception:
            log.info("%s refuses perturbed values, so its kernels meet only the caller's", op.name, exc_info=True)

    def measure(self, kernel: ops.Kernel, timer: Timer) -> float | None:
        """The seconds that one more call of the kernel takes; None if it raises or its result is wrong."""
        turn, is_first = self._calls[kernel] % len(self._expected), kernel not in self._calls
        self._calls[kernel] += 1
        try:
            with FilledEmpty(FILLS[1], inside_kernels=True) if is_first else nullcontext():
                results, seconds = self._run(kernel.function, bool(turn), timer)
        except Exception:
            log.info("The kernel %s raised in a trial", kernel.name, exc_info=True)
            return None
        expected = self._expected[turn]
        return seconds if len(results) == len(expected) and all(map(agree, results, expected)) else None

    def passes(self, kernel: ops.Kernel) -> bool:
        """Whether the kernel is right on both sets of values."""
        return all(self.measure(kernel, _untimed) is not None for _ in self._expected)

    def _run(
        self, function: Callable[..., Any], perturbed: bool, timer: Timer | None = None
    ) -> tuple[list[Any], float]:
        """The results and written tensors of one call, which leaves the random generators as they were."""
        for copy, original in self._copies:
            spanned(copy).copy_(spanned(original))
        for copy in self._varied if perturbed else ():
            if self._is_all_zero:
                spanned(copy).fill_(1)
            perturb_(copy)
        results: list[Any] = []
        with torch.random.fork_rng(self.gpus):
            seconds = (timer or _untimed)(lambda: results.append(self._schema.call(function, self._values)))
        return fakes.tree_leaves([results, self._schema.written(self._values)]), seconds


def is_right_on_new_values(candidate: Callable[..., Any], reference: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Compare two functions on other floats at the same addresses, of both signs unless the reference gives NaN so.

    That shows a remembered result, unwritten output, and a kernel that is right only for small positive numbers.
    """
    floats = [spanned(arg) for arg in tensors_in(args) if arg.is_floating_point() and arg.itemsize > 1]
    originals, generator = list(map(torch.clone, floats)), torch.Generator().manual_seed(0)
    try:
        for factors in (torch.tensor([-4, -1, 2, 4], device="cpu"), torch.tensor([2, 4], device="cpu")):
            for values, original in zip(floats, originals, strict=True):
                picked = torch.randint(len(factors), values.shape, generator=generator, device="cpu")
                values.copy_(original * factors[picked].to(values.device))
            expected = fakes.tree_leaves(reference(*args))
            if all(result.isfinite().all() for result in tensors_in(expected)):
                break
        with FilledEmpty(FILLS[1], inside_kernels=True):
            return all(map(agree, fakes.tree_leaves(candidate(*args)), expected))
    finally:
        for values, original in zip(floats, originals, strict=True):
            values.copy_(original)


def _untimed(call: Callable[[], Any]) -> float:
    call()
    return 0.0


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
