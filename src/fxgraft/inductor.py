"""Our passes on stock Inductor: `options` for one compile, and `partition_rules` for a block."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fxgraft._torch.operators import is_dispatched
from fxgraft.compilers.inductor import config
from fxgraft.compilers.inductor.hooks import post_grad_hook
from fxgraft.graph import OpSet, op_name
from fxgraft.graph.names import OpName
from fxgraft.observer import Observer
from fxgraft.rewrite import Pass, name_post_grad_passes
from fxgraft.runtime import by_value

__all__ = ["options", "partition_rules"]


def options(passes: Iterable[Pass] = (), cudagraph_split_at: Iterable[OpName] = ()) -> dict[str, Any]:
    """Return `torch.compile` options that run `passes` after Inductor's, and keep some ops out of CUDA graphs.

    Inductor caches the result under a digest of all that the passes reach, or not at all if there can be none. The
    options can be pickled for a spawned worker, lambdas and all.

    Example:
        >>> rule = fg.Rule(lambda x: x.cos().acos().cos(), lambda x: x.cos(), example=(torch.ones(2),))
        >>> fast = torch.compile(torch.nn.GELU(), options=fg.inductor.options(passes=[rule]))
    """
    found: dict[str, Any] = {}
    if named := name_post_grad_passes(passes):
        found[config.POST_GRAD_HOOK] = _hook(named)
    return found | _partition_entries(cudagraph_split_at)


def partition_rules(ops: Iterable[OpName]) -> AbstractContextManager[None]:
    """Have Inductor's scheduler keep `ops`, which are ops or their names, out of CUDA graphs for a `with` block.

    Example:
        >>> with fg.inductor.partition_rules(["aten::histc"]):
        ...     y = torch.compile(torch.sin)(torch.randn(4))
    """
    entries = _partition_entries(ops)
    return config.configured(entries) if entries else nullcontext()


def _hook(passes: Mapping[str, Pass]) -> Any:
    hook = post_grad_hook(passes, Observer())
    hook.reduced = lambda: (_unpickled_hook, (by_value.dumps(passes),))
    return hook


def _unpickled_hook(data: bytes) -> Any:
    return _hook(pickle.loads(data))


def _partition_entries(ops: Iterable[OpName]) -> dict[str, Any]:
    wanted = OpSet(ops)
    if not wanted:
        return {}
    overloads = list(filter(is_dispatched, wanted.overloads))
    if not overloads:
        raise ValueError(f"Inductor can split only at dispatcher ops, not at {', '.join(wanted.names)}")
    if lowered := sorted(op_name(op) for op in overloads if config.is_lowered_by_inductor(op)):
        raise ValueError(
            f"Inductor lowers {lowered[0]} itself, so it would never split there. "
            "Wrap the call in an op of your own, or use Backend(split_at=...)."
        )
    return {config.PARTITION_OPS: sorted(map(config.partition_name, overloads))}
