"""Tracing a plain function to the same functional ATen that AOTAutograd gives a model."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, tracing
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft._torch import fakes
from fxgraft._torch.collectives import FunctionalCollectives, drop_copies_back
from fxgraft._torch.operators import OpOverload
from fxgraft.lower.stand_ins import StandIns


@dataclass(frozen=True)
class Dialect:
    """Which ops a graph is written in."""

    preserved_ops: frozenset[OpOverload] = frozenset()
    """Composite ops that stay one node."""
    decompositions: Callable[[], Mapping[Any, Callable[..., Any]]] = dict
    finish: Callable[[fx.GraphModule], None] | None = None
    """Edits each graph after it is traced."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Dialect:
        return self


@dataclass(frozen=True)
class Trace:
    """A function as a functional graph.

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
    inputs = tuple(i for i, each in enumerate(args) if isinstance(each, (torch.Tensor, *fakes.SYMBOLIC)))
    stand_ins = StandIns(dialect.preserved_ops)
    written: list[int] = []

    def functional(*values: Any) -> list[Any]:
        with _functionalize_in_python():
            given = list(args)
            for position, value in zip(inputs, values, strict=True):
                given[position] = FunctionalTensor.to_functional(value) if isinstance(value, torch.Tensor) else value
            with stand_ins.catching(), FunctionalCollectives():
                returned = function(*given)
            results = [each for each in fakes.tree_leaves(returned) if each is not None]
            written.extend(position for position in inputs if _has_write(given[position]))
            return fakes.tree_map_only(FunctionalTensor, _unwrap, results + [given[each] for each in written])

    with (
        fakes.real_tensors(),
        tracing(TracingContext(mode)),
        _real_constants_allowed(mode),
        enable_python_dispatcher(),
        torch.inference_mode(False),
        fakes.as_lowered(),
        _failures_unlogged(),
        mode,
    ):
        module = make_fx(functional, dict(dialect.decompositions()))(*(args[each] for each in inputs))
    stand_ins.expand(module)
    drop_copies_back(module.graph)
    module.graph.eliminate_dead_code()
    if dialect.finish is not None:
        dialect.finish(module)
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    return Trace(module, inputs, count - len(written), tuple(written))


@contextmanager
def _real_constants_allowed(mode: fakes.FakeTensorMode) -> Iterator[None]:
    before, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = before


@contextmanager
def _failures_unlogged() -> Iterator[None]:
    """Torch logs each fake op that raises and each guard refused. Here the caller expects some, and reports them."""
    names = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
    loggers, thread = list(map(logging.getLogger, names)), threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return record.thread != thread or not (record.exc_info or str(record.msg).startswith("failed during"))

    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)


@contextmanager
def _functionalize_in_python() -> Iterator[None]:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with torch._C._ExcludeDispatchKeyGuard(keys), FunctionalTensorMode():
        yield


def _has_write(value: Any) -> bool:
    if not isinstance(value, FunctionalTensor):
        return False
    torch._sync(value)
    if torch._functionalize_has_metadata_mutation(value.elem):
        raise RuntimeError("it changes the shape or strides of an argument in place")
    return bool(torch._functionalize_has_data_mutation(value.elem))  # type: ignore[attr-defined]


def _unwrap(value: FunctionalTensor) -> torch.Tensor:
    torch._sync(value)
    return torch._from_functional_tensor(value.elem)
