"""Calling a `Program` in place of the captured graph, without AOTAutograd, which no warm start has run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import aot, aot_calls, fakes
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.graph import edit, effects
from fxgraft.graph.codegen import PythonCode
from fxgraft.graph.values import is_number
from fxgraft.observer import Run


@dataclass(frozen=True)
class _View:
    """Makes an output again from what it is a view of. Positions count through the inputs and then the results."""

    code: PythonCode
    sources: Sequence[int]
    requires_grad: bool

    def __call__(self, values: Sequence[Any]) -> torch.Tensor:
        (view,) = self.code(*(values[at] for at in self.sources))
        return view.detach() if view.requires_grad and not self.requires_grad else view


@dataclass(frozen=True)
class Convention:
    """Says how an inference or a forward graph takes the captured graph's inputs and gives its outputs."""

    wrapping: aot_calls.Wrapping
    views: Mapping[int, _View]
    """For each output that is a view of an input, or of a result that has a gradient."""
    is_plain: bool
    """Whether the graph takes the inputs as they are."""

    @staticmethod
    def of(module: fx.GraphModule, input_count: int) -> Convention:
        """Read it off the final graph that is being compiled, or raise `Unkeyable`."""
        wrapping = aot_calls.wrapping(module.graph)
        if isinstance(wrapping, str):
            raise Unkeyable(wrapping)
        results: Any = module.graph.output_node().args[0]
        nodes = [*module.graph.find_nodes(op="placeholder"), *results[: wrapping.returned]]
        outputs = enumerate(wrapping.outputs)
        views = {at: _view(results[at], output, nodes) for at, output in outputs if output.is_view}
        return Convention(wrapping, views, wrapping.inputs == [(at,) for at in range(input_count)])

    @property
    def constants(self) -> set[str]:
        """Return the names of the captured graph's own tensors that it takes."""
        return {path[0] for path in self.wrapping.inputs if isinstance(path[0], str)}

    def __call__(self, run: Run, constants: Mapping[str, Any], *args: Any) -> Sequence[Any]:
        wrapping = self.wrapping
        inputs = args if self.is_plain else [_reach(path, args, constants) for path in wrapping.inputs]
        if wrapping.written:
            torch.autograd.graph.increment_version([inputs[at] for at in wrapping.written])
        results = list(run(list(inputs)))
        if wrapping.has_aliases:
            values = [*inputs, *results]
            for at, output in enumerate(wrapping.outputs):
                if output.base is not None:
                    results[at] = self.views[at](values) if output.is_view else values[output.base]
        if wrapping.grad_mode is not None:
            torch.set_grad_enabled(wrapping.grad_mode)
        return results[: len(wrapping.outputs)]


def without_gradients(run: Run) -> Run:
    """Return what runs a lowered graph whatever the caller's grad mode and autocast are."""

    def call(inputs: list[Any]) -> Sequence[Any]:
        if not (torch.is_grad_enabled() or aot.autocast_is_on()):
            return run(inputs)
        with fakes.as_lowered():
            return run(inputs)

    return call


def _reach(path: aot_calls.Path, args: Sequence[Any], constants: Mapping[str, Any]) -> Any:
    root, *steps = path
    value = constants[root] if isinstance(root, str) else args[root]
    for step in steps:
        value = step(value)
    return value


def _view(result: fx.Node, output: aot_calls.Output, nodes: Sequence[fx.Node]) -> _View:
    """Return the view ops that lead from an output's base to it, with the arithmetic on sizes that they need."""
    assert output.base is not None
    base = nodes[output.base]
    is_remade: Callable[[fx.Node], bool] = lambda node: (  # noqa: E731
        node is not base and node.op == "call_function" and (effects.is_view(node) or is_number(node))
    )
    region = edit.Region(is_remade)
    region.need(result)
    way: Any = result
    while way is not base and way is not None and effects.is_view(way):
        way = effects.viewed(way)
    if way is not base or not all(
        node in nodes and (node is base or node.op == "placeholder") for node in region.inputs
    ):
        raise Unkeyable("an output is a view that the graph does not make from its base")
    sources = [output.base if node is base else nodes.index(node) for node in region.inputs]
    code = PythonCode.of(edit.extract(region.nodes, list(region.inputs), [result]))
    return _View(code, sources, output.requires_grad)
