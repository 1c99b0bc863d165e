"""A functional graph as plain data, from which another process makes the graph and its fake values again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxgraft._torch import fakes
from fxgraft.graph import edit
from fxgraft.graph.meta import WEIGHT
from fxgraft.graph.values import attribute, value_of

_KEPT = (WEIGHT, "custom", "stack_trace")


@dataclass(frozen=True)
class _Link:
    position: int


class _Node(NamedTuple):
    op: str
    target: Any
    arguments: Any
    """Its `args` and `kwargs`; for an input, its layout or its number; for a constant, the value."""
    meta: dict[str, Any]


class PortableGraph:
    """Holds the nodes of a graph, and the value that each symbol in its inputs had when it was traced."""

    def __init__(self, module: fx.GraphModule) -> None:
        links = {node: _Link(position) for position, node in enumerate(module.graph.nodes)}
        values = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        self._hints = fakes.hints_in(values)
        self._nodes = [
            _Node(node.op, node.target, _held(node, links), {key: node.meta[key] for key in _KEPT if key in node.meta})
            for node in module.graph.nodes
        ]

    @property
    def can_be_rebuilt(self) -> bool:
        return all(symbol.is_integer and hint is not None and hint >= 0 for symbol, hint in self._hints.items())

    def module(self) -> fx.GraphModule:
        """Return the graph, in a fake mode of its own."""
        graph, owner, mode = fx.Graph(), nn.Module(), fakes.new_mode()
        symbolic, nodes = fakes.symbolic_numbers(mode, self._hints), []
        for op, target, held, meta in self._nodes:
            if op in ("placeholder", "get_attr"):
                node = graph.create_node(op, target)
                node.meta["val"] = _fake(fakes.tree_map(symbolic, held), mode)
                if op == "get_attr":
                    setattr(owner, target, held)
            else:
                linked = fx.node.map_aggregate(held, lambda leaf: nodes[leaf.position] if type(leaf) is _Link else leaf)
                node = graph.create_node(op, target, *linked)
            if op == "call_function":
                with fakes.compiling_in(mode):
                    edit.infer(node)
            node.meta.update(meta)
            nodes.append(node)
        return fx.GraphModule(owner, graph)


def _held(node: fx.Node, links: dict[fx.Node, _Link]) -> Any:
    if node.op == "get_attr":
        return attribute(node)
    if node.op != "placeholder":
        return fx.node.map_arg((node.args, node.kwargs), links.__getitem__)  # type: ignore[arg-type]
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        value = tuple(value.shape), value.stride(), value.storage_offset(), value.dtype, value.device
    return fakes.tree_map(fakes.to_sympy, value)


def _fake(held: Any, mode: fakes.FakeTensorMode) -> Any:
    if not isinstance(held, tuple):
        return fakes.fresh(held, mode)
    with fakes.real_tensors(), mode, torch.inference_mode(False):
        return fakes.empty_at(*held)
