"""Keeping the copies at a functional graph's end from overwriting what another of them has yet to read."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxgraft.graph import edit, effects

aten = torch.ops.aten


def read_before_writing(graph: fx.Graph) -> None:
    """Where an input's old value is copied into an input, take a copy of it first.

    Lowering leaves no such graph, but a rule that returns its argument can, and so can Inductor as it drops a `clone`.
    """
    written: dict[fx.Node, fx.Node] = {}
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target: Any
        source: Any
        target, source = copy.args[:2]
        written.setdefault(effects.root(target), copy)
        base = source
        while isinstance(base, fx.Node) and effects.is_view(base):
            base = effects.viewed(base)
        if base in written and base.op == "placeholder" and source is not target and source < written[base]:
            with graph.inserting_before(written[base]):
                copy.update_arg(1, edit.call(copy, aten.clone.default, source))
