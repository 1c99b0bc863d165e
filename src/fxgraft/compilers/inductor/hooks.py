"""The passes that run inside Inductor, after its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft.cache.fingerprint import fingerprint
from fxgraft.cache.machine import place
from fxgraft.compilers.inductor import config
from fxgraft.compilers.inductor.old_values import keep_arguments_apart, read_before_writing
from fxgraft.lower.tracing import Dialect, set_dialects
from fxgraft.observer import Observer
from fxgraft.passes.in_place import unwrap_calls_without_writes
from fxgraft.rewrite import Pass, run_passes

_POST_GRAD = Dialect(decompositions=config.decompositions)


def post_grad_hook(
    passes: Mapping[str, Pass],
    observer: Observer,
    before: Sequence[Any] = (),
    last: Callable[[fx.Graph], None] | None = None,
) -> Any:
    """Return a hook that runs the user's own hooks `before`, then `passes`, then `last`, which changes no result.

    It also puts back the copies that Inductor has dropped, where a write needs them.
    """

    def run(graph: fx.Graph) -> None:
        for other in before:
            other(graph)
        if graph.owning_module is not None:
            set_dialects(graph.owning_module, [_POST_GRAD])
        run_passes(passes, graph, observer, post_grad=True)
        if last is not None:
            last(graph)
        unwrap_calls_without_writes(graph)
        read_before_writing(graph)
        keep_arguments_apart(graph)

    def key() -> str | None:
        others = [other.uuid() if hasattr(other, "uuid") else None for other in before]
        return fingerprint([list(passes.values()), others, last is None, place()]) if all(others) else None

    return config.custom_pass(run, key)


def keeping_strides(module: fx.GraphModule, before: Any) -> Any:
    """Return a hook that holds the outputs to the strides in `module`, for which later pieces are compiled.

    Inductor would keep those of its own trace, where a decomposition may have changed them.
    """
    outputs: Any = module.graph.output_node().args[0]
    values = [node.meta.get("val") for node in outputs]
    strides = [value.stride() if getattr(value, "layout", None) == torch.strided else None for value in values]

    def run(graph: fx.Graph) -> None:
        before(graph)
        if recorded := graph.output_node().meta.get("original_output_strides"):  # A subgraph has none.
            recorded[len(recorded) - len(strides) :] = strides

    return config.custom_pass(run, before.uuid)
