"""Computing at compile time what depends on no input and no weight."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.fakes import untraced
from fxgraft.graph import edit, effects, traits
from fxgraft.graph.values import evaluate, signature, value_of
from fxgraft.lower.tidy import drop_dead

log = logging.getLogger(__name__)

_MOST_ELEMENTS = 2**18
"""A larger constant costs more to keep and to convert than to compute."""
_LITERAL = torch.ops.aten.lift_fresh_copy.default
"""Marks a tensor that the program spelled out. Any other attribute may be a weight."""


def fold_constants(module: fx.GraphModule, keep: Callable[[fx.Node], bool]) -> None:
    """Replace calls by constants, except those to `keep` and those whose result is mutated or returned."""
    graph = module.graph
    if not any(node.op == "call_function" and _is_seed(node) for node in graph.nodes):
        return
    changing = effects.written_roots(graph) | effects.returned_roots(graph)
    known: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if node.op != "call_function" or not (_is_seed(node) or known.keys() >= set(node.all_input_nodes)):
            continue
        if node not in changing and _may_fold(node) and not keep(node) and (value := _run(node, known)) is not None:
            known[node] = value
    names = (name for i in itertools.count() if not hasattr(module, name := f"folded_{i}"))
    for node in _frontier(known):
        module.register_buffer(name := next(names), known[node])
        with graph.inserting_before(node):
            constant = graph.get_attr(name)
        constant.meta = edit.provenance(node) | {"val": value_of(node)}
        node.replace_all_uses_with(constant)
    drop_dead(graph)


def _frontier(known: dict[fx.Node, Any]) -> list[fx.Node]:
    """Return the known values that other calls read. A view stays a view, of a constant."""
    read = (node for node in known if not known.keys() >= node.users.keys())
    return list(dict.fromkeys(map(effects.root, read)))


def _is_seed(node: fx.Node) -> bool:
    inputs = node.all_input_nodes
    return not inputs or (node.target is _LITERAL and inputs[0].op == "get_attr")


def _may_fold(node: fx.Node) -> bool:
    value = value_of(node)
    return (
        traits.is_aten(node.target)
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not fakes.symbols_in(value)
        and value.numel() <= _MOST_ELEMENTS
        and not effects.has_effect(node)
    )


def _run(node: fx.Node, known: dict[fx.Node, Any]) -> torch.Tensor | None:
    try:
        with torch.inference_mode(False), untraced():
            value = evaluate(node, known)
    except Exception:  # The call will raise the same to the program, which may be ready for it.
        log.debug("%s was not folded", node.format_node(), exc_info=True)
        return None
    return value if type(value) is torch.Tensor and signature(value) == signature(value_of(node)) else None
