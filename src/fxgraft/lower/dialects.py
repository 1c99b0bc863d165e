"""Which ops a lowered graph is written in. A pattern is traced the same way as the graph that it is sought in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from fxgraft.lower.tracing import Dialect

aten = torch.ops.aten

DEFAULT = Dialect(preserved_ops=frozenset({aten.scaled_dot_product_attention.default, aten.rms_norm.default}))

_KEY = "fxgraft_dialects"


def with_opened(dialect: Dialect) -> tuple[Dialect, Dialect]:
    """A dialect, and the same with no op kept whole: autograd opens each call that needs a gradient."""
    return dialect, replace(dialect, preserved_ops=frozenset())


def set_dialects(module: fx.GraphModule, dialects: Sequence[Dialect]) -> None:
    module.meta[_KEY] = tuple(dialects)


def dialects_of(graph: fx.Graph) -> tuple[Dialect, ...]:
    """Replacements are written in the first."""
    return getattr(graph.owning_module, "meta", {}).get(_KEY, with_opened(DEFAULT))
