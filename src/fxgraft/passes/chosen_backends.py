"""Honouring a model's `sdpa_kernel`.

The context is gone from a lowered graph, so a call that was kept whole would choose its backend afresh when it is
compiled or run, and could give other strides than were traced. Once the passes have seen it, it is opened to the ops
of the backend that the model chose.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import sdpa
from fxgraft.graph import op_name
from fxgraft.graph.meta import CHOSEN_BACKENDS
from fxgraft.graph.source import where
from fxgraft.graph.subgraphs import graphs_to_edit
from fxgraft.lower.attention import PUBLIC
from fxgraft.lower.decompose import Decomposer, splice


def open_to_chosen_backends(module: fx.GraphModule) -> None:
    """Replace each attention call that was traced under `sdpa_kernel` by the ops that it ran there."""
    decomposer_for = functools.cache(_decomposer)
    for graph in graphs_to_edit(module):
        for node in graph.find_nodes(op="call_function", target=PUBLIC):
            if (backends := node.meta.pop(CHOSEN_BACKENDS, None)) is None:
                continue
            if (body := decomposer_for(backends).body(node)) is None:
                raise ValueError(f"{op_name(node)} at {where(node)} cannot be traced with only {', '.join(backends)}")
            splice(node, body)


def _decomposer(backends: sdpa.Backends) -> Decomposer:
    def attend(*args: Any, **kwargs: Any) -> Tensor:
        with sdpa.only(backends):
            return PUBLIC(*args, **kwargs)

    own: dict[Any, Any] = {PUBLIC: attend, sdpa.SAFE_SOFTMAX: _safe_softmax}
    return Decomposer(accepts=lambda node: node.target not in own, own=own)


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Compute `_safe_softmax` in ops that Inductor does not take for attention, which it would fuse again."""
    return torch.where(scores.amax(dim, keepdim=True) == -math.inf, 0, scores.softmax(dim, dtype=dtype))
