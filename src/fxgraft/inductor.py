"""Our passes on stock Inductor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import fx

from fxgraft._torch.effects import is_dispatched
from fxgraft._torch.tracing import Dialect
from fxgraft.cache.fingerprint import fingerprint
from fxgraft.capture import global_state
from fxgraft.compilers.inductor import driver
from fxgraft.compilers.inductor.old_values import keep_arguments_apart, read_before_writing
from fxgraft.graph import OpSet, op_name
from fxgraft.graph.names import OpName
from fxgraft.lower.dialects import set_dialects
from fxgraft.observer import Observer
from fxgraft.passes.in_place import unwrap_calls_without_writes
from fxgraft.rewrite import Pass, name_passes, run_passes

__all__ = ["options", "partition_rules"]

_POST_GRAD = Dialect(decompositions=driver.decompositions)


def options(passes: Iterable[Pass] = (), cudagraph_split_at: Iterable[OpName] = ()) -> dict[str, Any]:
    """For `torch.compile(model, options=...)`: run `passes` after Inductor's own, and keep ops out of CUDA graphs.

    Inductor caches the result under a digest of all that the passes reach, or not at all if there can be none.
    """
    found: dict[str, Any] = {}
    if named := name_passes(passes):
        found[driver.POST_GRAD_HOOK] = post_grad_hook(named, Observer())
    return found | _partition_entries(cudagraph_split_at)


def partition_rules(ops: Iterable[OpName]) -> AbstractContextManager[None]:
    """For a `with` block, have Inductor's scheduler keep `ops` out of CUDA graphs."""
    entries = _partition_entries(ops)
    return driver.configured(entries) if entries else nullcontext()


def post_grad_hook(
    passes: Mapping[str, Pass],
    observer: Observer,
    before: Sequence[Any] = (),
    last: Callable[[fx.Graph], None] | None = None,
) -> Any:
    """A hook that runs the user's own hooks `before`, then `passes`, then `last`, which changes no result.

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
        others = [each.uuid() if hasattr(each, "uuid") else None for each in before]
        return fingerprint([list(passes.values()), others, last is None, global_state.place()]) if all(others) else None

    return driver.hook(run, key)


def _partition_entries(ops: Iterable[OpName]) -> dict[str, Any]:
    wanted = OpSet(ops)
    if not wanted:
        return {}
    overloads = list(filter(is_dispatched, wanted.overloads))
    if not overloads:
        raise ValueError(f"Inductor can split only at dispatcher ops, not at {', '.join(wanted.names)}")
    if lowered := sorted(op_name(op) for op in overloads if driver.is_lowered_by_inductor(op)):
        raise ValueError(
            f"Inductor lowers {lowered[0]} itself, so it would never split there. "
            "Wrap the call in an op of your own, or use Backend(split_at=...)."
        )
    return {driver.PARTITION_OPS: sorted(map(driver.partition_name, overloads))}
