"""Running the user's calls, noting all that a caller can observe of each, and comparing two runs."""

from __future__ import annotations

import copy
import functools
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxgraft._torch import dispatch, fakes
from fxgraft.capture import isolation
from fxgraft.graph.effects import has_other_ranks
from fxgraft.report.records import Measure
from fxgraft.testing.calls.reach import reach
from fxgraft.testing.calls.state import State
from fxgraft.testing.values import tensors
from fxgraft.testing.values.float64 import Widened, if_possible
from fxgraft.testing.values.nested import Container, flatten, structure_difference
from fxgraft.testing.values.randomness import RandomState, seeded
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized

_TIMING_SECONDS = 2
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Observation:
    """An observation holds the values of one call by path. Nothing later changes them."""

    output: dict[str, Any]
    state: dict[str, Any]
    """The inputs and all else that the program reaches, after the call."""
    aliases: dict[str, str]
    """For each value that aliases an input or an earlier output, the first such."""
    tracked: set[str]
    """The outputs that need a gradient."""
    seconds: float
    is_random: bool
    gradients: dict[str, Tensor | None] = field(default_factory=dict)

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        return self.output | self.state | self.gradients


class Workload:
    """A workload is a function with its calls. Every run starts from the state of now, and puts it back."""

    def __init__(self, function: Callable[..., Any], calls: Sequence[Call], grad: bool) -> None:
        self.function, self.grad = isolation.uncompiled(function), grad
        self.calls = list(calls)
        self._name = "model" if isinstance(self.function, nn.Module) else "fn"
        self._state = State({self._name: self.function} | self._arguments(self.calls))

    def only(self, call: Call) -> Workload:
        """Return the workload of one of the calls. It shares the saved state, which is as large as the model."""
        alone = copy.copy(self)
        alone.calls = [call]
        vars(alone).pop("precise", None)
        return alone

    def restore(self) -> None:
        self._state.restore()

    def run(
        self, function: Callable[..., Any], around: Callable[[], Any] = nullcontext
    ) -> Generator[Observation, None, None]:
        """Make each call through `function`, inside `around()`. Close the iterator to put the state back."""
        try:
            with self._grad_mode():
                calls = self._with_fresh_history()
            for call in calls:
                with self._grad_mode():
                    observation = self._observe(function, call, around)
                yield observation
        finally:
            self._state.restore()

    def eager(self, seed: int | None = None) -> list[Observation]:
        with nullcontext() if seed is None else seeded(seed), torch.compiler.set_stance("force_eager"):
            return list(self.run(self.function))

    @functools.cached_property
    def precise(self) -> list[Observation] | None:
        """Return the eager run in float64, if the program can run so.

        Widening each weight for one op takes the least memory, but autograd and a few ops want all of them wide.
        """
        for parameters in [True] if self.grad else [False, True]:
            try:
                with if_possible(), torch.compiler.set_stance("force_eager"):
                    self._state.widen(parameters)
                    return list(self.run(self.function, Widened))
            finally:
                self._state.restore()
        return None

    def seconds_a_call(self, compiled: Callable[..., Any]) -> tuple[float, float]:
        """Return the median time of the first call, compiled and eager. They take turns, from the same state."""
        times: tuple[list[float], list[float]] = [], []
        end = time.perf_counter() + _TIMING_SECONDS
        while len(times[0]) < 3 or (len(times[0]) < 100 and time.perf_counter() < end):
            for function, stance, own in zip((compiled, self.function), ("default", "force_eager"), times, strict=True):
                try:
                    with self._grad_mode(), torch.compiler.set_stance(stance):
                        own.append(_timed(function, self._with_fresh_history()[0])[1])
                finally:
                    self._state.restore()
        return statistics.median(times[0]), statistics.median(times[1])

    def _grad_mode(self) -> AbstractContextManager[object]:
        return torch.enable_grad() if self.grad else nullcontext()

    def _with_fresh_history(self) -> list[Call]:
        """Return the calls, with copies of the inputs whose autograd history a run could change for good."""
        needs_source = self.grad and not any(tensor.requires_grad for tensor in self._state.tensors.values())

        @functools.cache
        def fresh(tensor: Tensor) -> Tensor:
            if tensor.is_leaf and not (needs_source and tensor.is_floating_point()):
                return tensor
            (copy,) = tensors.copies([tensor])
            return _Source.apply(copy, torch.ones((), requires_grad=True))

        def refreshed(value: Any) -> Any:
            leaves = [leaf for leaf in fakes.tree_leaves(value) if isinstance(leaf, Tensor)]
            return value if all(fresh(leaf) is leaf for leaf in leaves) else fakes.tree_map_only(Tensor, fresh, value)

        return [
            (tuple(map(refreshed, args)), {name: refreshed(value) for name, value in kwargs.items()})
            for args, kwargs in self.calls
        ]

    @staticmethod
    def _arguments(calls: Sequence[Call]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for index, (args, kwargs) in enumerate(calls):
            prefix = f"then[{index - 1}]." if index else ""
            named |= {f"{prefix}args[{position}]": value for position, value in enumerate(args)}
            named |= {f"{prefix}kwargs[{name!r}]": value for name, value in kwargs.items()}
        return named

    def _observe(self, function: Callable[..., Any], call: Call, around: Callable[[], Any]) -> Observation:
        roots = self._arguments([call]) | {self._name: self.function}
        sources = {path: value for path, value in reach(roots) if _is_tracked(value)} if self.grad else {}
        edges = {path: torch.autograd.graph.get_gradient_edge(tensor) for path, tensor in sources.items()}
        generators = RandomState()
        with around():
            result, seconds = _timed(function, call)
        output = flatten(result, "output", any_object=True)
        state = {path: value for path, value in reach(roots) if isinstance(value, (Tensor, int, float))}
        tracked = {path for path, value in output.items() if _is_tracked(value)}
        frozen = self._frozen(output), self._frozen(state)
        aliases = tensors.aliases([*state.items(), *output.items()])
        observation = Observation(*frozen, aliases, tracked, seconds, not generators.is_current())
        if edges and tracked:
            with around(), dispatch.autocast_off():  # As `backward()` is meant to be called, and is compiled.
                observation.gradients = _gradients([output[path] for path in output if path in tracked], edges)
        return observation

    def _frozen(self, values: Mapping[str, Any]) -> dict[str, Any]:
        def freeze(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._state.frozen(value)
            return value.copy() if isinstance(value, numpy.ndarray) else value

        return {path: freeze(value) for path, value in values.items()}


class _Source(torch.autograd.Function):
    """This gives a tensor a history of its own, so that it takes a gradient and may still be mutated."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        return tensors.laid_over(tensor, tensor) if tensors.has_storage(tensor) else tensor.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


def _timed(function: Callable[..., Any], call: Call) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function(*call[0], **call[1])
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _gradients(outputs: Sequence[Tensor], edges: Mapping[str, Any]) -> dict[str, Tensor | None]:
    """Return the gradients of a randomly weighted sum, since a plain one has none through a softmax or a norm."""
    generator = torch.Generator().manual_seed(0)
    # Sixteenths are exact in every dtype.
    weights = [
        (torch.randint(-32, 33, output.shape, generator=generator, device="cpu") / 16).to(output) for output in outputs
    ]
    found = torch.autograd.grad(outputs, list(edges.values()), weights, allow_unused=True, retain_graph=True)
    return {f"the gradient of {path}": gradient for path, gradient in zip(edges, found, strict=True)}


def compare(
    workload: Workload, at: int, actual: Observation, expected: Observation, tolerance: Tolerance
) -> list[Measure]:
    """Measure each value of the program's call `at` that is not the very same in both, and each other difference."""
    # Other ranks would not make the call once more.
    defined = Uninitialized(lambda: (expected if has_other_ranks() else workload.eager()[at]).values, tolerance)
    if difference := structure_difference(actual.output, expected.output, leaf_types=True):
        return [Measure("the", fault=difference)]
    measures = list(_other_differences(actual, expected))
    for path, want in expected.values.items():
        if path in actual.values and not isinstance(want, Container) and actual.values[path] is not want:
            got = actual.values[path]
            if path in expected.gradients and (got is None or want is None):
                got, want = (torch.zeros_like(want), want) if got is None else (got, torch.zeros_like(got))

            def exact(path: str = path) -> object:
                return workload.precise[at].values.get(path) if workload.precise else None

            name = f"{path} afterwards" if path in expected.state else path
            measures.append(defined.judge(path, name, got, want, exact))
    return measures


def _other_differences(actual: Observation, expected: Observation) -> Iterator[Measure]:
    for path in expected.output:
        got, want = actual.aliases.get(path), expected.aliases.get(path)
        if got != want:
            yield Measure(path, fault=f"shares memory with {got or 'nothing'}, but in eager with {want or 'nothing'}")
        if (path in actual.tracked) != (path in expected.tracked):
            yield Measure(path, fault=f"has requires_grad={path in actual.tracked}, unlike in eager")
    for path, value in expected.state.items():
        if path not in actual.state and isinstance(value, Tensor):
            yield Measure(path, fault="was not set")
