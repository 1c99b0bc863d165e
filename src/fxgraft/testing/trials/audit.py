"""What can be wrong with an op's call, for `check_op` and for the calls in a graph alike.

Every later stage relies on an op's schema and its fake. Some faults show only in further calls: unwritten output, a
later wrong result, and a remembered one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft.errors import headline, is_out_of_memory
from fxgraft.graph.values import sizes
from fxgraft.ops.comparing import activations_among, filled_runs, perturb_
from fxgraft.ops.schema import map_tensors, tensors_in
from fxgraft.report.records import Measure
from fxgraft.testing.values.tensors import copies, has_storage
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized

Results = Callable[[Sequence[Any]], Mapping[str, Any]]
"""From arguments, which it leaves as they are, to the results and the mutated values by name."""

_MOST_CALLS, _FEWEST_CALLS, _ENOUGH_SECONDS = 128, 4, 1.0
_EXACT = Tolerance(0, 0)


@dataclass(frozen=True)
class Breach:
    """A breach is one call's broken promise. `inputs` are the values of `node.all_input_nodes`."""

    node: fx.Node
    inputs: Sequence[Any]
    claim: str
    """The promise, as a Python expression over the call's `results` and its tensor arguments, `given`."""


@dataclass(frozen=True)
class Fault:
    """A fault says how a run went wrong. With no `measure`, `breach` or `aliased`, the run raised."""

    sentence: str
    measure: Measure | None = None
    values: tuple[Any, Any] = field(default=(None, None), repr=False)
    """The value that differs, and what it should be."""
    index: int = 0
    """The place of that value among a trial's outputs, followed by its inputs afterwards."""
    breach: Breach | None = None
    aliased: bool = False

    @property
    def kind(self) -> tuple[bool, ...]:
        return self.measure is None, self.breach is None, self.aliased


def unlike_fake(real: Tensor, fake: Any, strides_count: bool = True) -> tuple[str, Any, Any] | None:
    """Return the first property that a fake gets wrong, with its real and its fake value. A symbolic size fits any."""
    if not isinstance(fake, Tensor):
        return "type", "Tensor", type(fake).__name__
    for name in ("dtype", "device", "layout"):
        if getattr(real, name) != getattr(fake, name):
            return name, getattr(real, name), getattr(fake, name)
    if real.dim() != fake.dim() or not all(map(_fits, real.shape, sizes(fake.shape))):
        return "shape", list(real.shape), list(sizes(fake.shape))
    if strides_count and real.layout == torch.strided and real.numel():
        steps = zip(real.stride(), sizes(fake.stride()), real.shape, strict=True)
        if not all(_fits(step, promised) for step, promised, size in steps if size > 1):
            return "strides", real.stride(), sizes(fake.stride())
    return None


def _fits(size: int, promised: Any) -> bool:
    return not isinstance(promised, int) or size == promised


def stress(kernel: Results, reference: Results, arguments: Sequence[Any], tolerance: Tolerance) -> Fault | None:
    """Hold further calls of a kernel against its own first one, so that a kernel which is only lossy passes."""
    try:
        return next(_faults_in_further_calls(kernel, reference, arguments, tolerance), None)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Fault(f"raises in a later call: {headline(error)}", Measure("a later call"))


def _faults_in_further_calls(
    kernel: Results, reference: Results, arguments: Sequence[Any], tolerance: Tolerance
) -> Iterator[Fault]:
    originals = activations_among(list(filter(has_storage, tensors_in(arguments))))
    activations = dict(zip(map(id, originals), copies(originals), strict=True))
    held = map_tensors(lambda tensor: activations.get(id(tensor), tensor), arguments)
    defined = Uninitialized(lambda: reference(held), tolerance)

    def faults(sentence: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[Fault]:
        for name, want in expected.items():
            if (measure := defined.judge(name, name, actual.get(name), want)).fault:
                yield Fault(f"{sentence}: {measure}", measure, (actual.get(name), want))

    returned = kernel(held)
    first = _snapshot(returned)
    one, other, again = filled_runs(lambda: _snapshot(kernel(held)), inside_kernels=True)
    if not any(faults("", again, one)):  # Else it differs from call to call anyway, which is told next.
        yield from faults("leaves part of its output unwritten", other, one)
    del one, other, again

    end = time.perf_counter() + _ENOUGH_SECONDS
    for count in range(_MOST_CALLS):
        if count >= _FEWEST_CALLS and time.perf_counter() > end:
            break
        yield from faults("gives another result in a later call with equal arguments", kernel(held), first)

    before = _snapshot(reference(held))
    for tensor in activations.values():
        perturb_(tensor)
    try:
        after, actual = reference(held), kernel(held)
    except Exception:  # The new values are not valid ones.
        after = actual = {}
    # Only a result that stays the very same counts, as the kernel may rely on something in the old values.
    stale = [name for name in first if name in after and not _EXACT.judge(name, actual.get(name), first[name]).fault]
    moved = {name: after[name] for name in stale if defined.judge(name, name, after[name], before[name]).fault}
    yield from faults("returns a remembered result for new values", actual, moved)
    yield from faults("overwrites the result of an earlier call", returned, first)


def _snapshot(results: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(results, copies(list(results.values())), strict=True))
