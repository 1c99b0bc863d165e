"""Tracing a plain function to the same functional ATen that AOTAutograd gives a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft._torch import fakes, tracing
from fxgraft._torch.operators import OpOverload
from fxgraft.graph.meta import DIALECTS, TRACED
from fxgraft.graph.traits import aten
from fxgraft.lower.stand_ins import StandIns
from fxgraft.lower.tidy import drop_copies_back


@dataclass(frozen=True)
class Dialect:
    """A dialect says which ops a graph is written in. A pattern is traced in that of the graph to search."""

    preserved_ops: frozenset[OpOverload] = frozenset()
    """Composite ops that stay one node."""
    decompositions: Callable[[], Mapping[Any, Callable[..., Any]]] = dict
    finish: Callable[[fx.GraphModule], None] | None = None
    """Edits each graph after it is traced."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Dialect:
        return self


DEFAULT = Dialect(frozenset({aten.scaled_dot_product_attention.default, aten.rms_norm.default}))


def with_opened(dialect: Dialect) -> tuple[Dialect, Dialect]:
    """Return a dialect, and the same with no op preserved: autograd decomposes each call that needs a gradient."""
    return dialect, replace(dialect, preserved_ops=frozenset())


def set_dialects(module: fx.GraphModule, dialects: Sequence[Dialect]) -> None:
    module.meta[DIALECTS] = tuple(dialects)


def dialects_of(graph: fx.Graph) -> tuple[Dialect, ...]:
    """Return the dialects in which a pattern is traced to be sought in a graph. Replacements are in the first."""
    return getattr(graph.owning_module, "meta", {}).get(DIALECTS, with_opened(DEFAULT))


@dataclass(frozen=True)
class Trace:
    """A trace holds a function as a functional graph.

    The graph takes the tensors and symbolic numbers among the arguments, whose positions are `inputs`. It returns the
    function's `results` values, and then the new value of each argument whose position is in `written`.
    """

    module: fx.GraphModule
    inputs: tuple[int, ...]
    results: int
    written: tuple[int, ...]

    @property
    def placeholders(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> list[Any]:
        return list(self.module.graph.output_node().args[0])  # type: ignore[arg-type]


def trace(function: Callable[..., Any], args: Sequence[Any], mode: fakes.FakeTensorMode, dialect: Dialect) -> Trace:
    """Trace `function` on `args`, whose tensors are distinct fakes of `mode`. It gets no gradients or autocast."""
    inputs = tuple(i for i, arg in enumerate(args) if isinstance(arg, (torch.Tensor, *fakes.SYMBOLIC)))
    stand_ins = StandIns(dialect.preserved_ops)
    written: list[int] = []

    def functional(*values: Any) -> list[Any]:
        with tracing.functionalizing():
            given = list(args)
            for position, value in zip(inputs, values, strict=True):
                given[position] = tracing.to_functional(value)
            with stand_ins.catching(), tracing.FunctionalCollectives():
                returned = function(*given)
            results = [leaf for leaf in fakes.tree_leaves(returned) if leaf is not None]
            written.extend(position for position in inputs if tracing.was_mutated(given[position]))
            return list(map(tracing.from_functional, results + [given[position] for position in written]))

    def untraced(*values: Any) -> list[Any]:
        given = list(args)
        for position, value in zip(inputs, values, strict=True):
            given[position] = value.clone() if position in written else value
        results = [leaf for leaf in fakes.tree_leaves(function(*given)) if leaf is not None]
        return results + [given[position] for position in written]

    with tracing.tracing_fakes(mode), tracing.failures_unlogged():
        module = make_fx(functional, dict(dialect.decompositions()))(*(args[position] for position in inputs))
    module.meta[TRACED] = untraced
    stand_ins.expand(module)
    drop_copies_back(module.graph)
    module.graph.eliminate_dead_code()
    if dialect.finish is not None:
        dialect.finish(module)
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    return Trace(module, inputs, count - len(written), tuple(written))
