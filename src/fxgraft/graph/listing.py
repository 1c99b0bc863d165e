"""What a lowered graph computes from the model's own tensors, in a form that two captures of one call share.

`identity` tells whether two graphs can run the same code. Here the order of inputs, the names of symbols, and views or
sizes that are worked out twice make no difference, but it counts which weight an input is.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import aot, fakes, graph_modules
from fxgraft.graph import effects, traits
from fxgraft.graph.identity import constant_name, tensor_digest
from fxgraft.graph.names import op_name
from fxgraft.graph.values import attribute, is_number, value_of


def input_names(captured: fx.Graph) -> list[str]:
    """Return the expression by which the frame reaches each input of a captured graph."""
    return [graph_modules.source_name(node) for node in captured.find_nodes(op="placeholder")]


class Listing:
    """A listing holds a digest of each call of a graph. `inputs` are the `input_names` of its captured graph."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[str] = ()) -> None:
        self._digests: dict[fx.Node, str] = {}
        self._calls: list[tuple[str, fx.Node]] = []
        self.is_static = not any(fakes.symbols_in(value_of(node)) for node in module.graph.find_nodes(op="placeholder"))
        unnamed = itertools.count()
        for node in module.graph.nodes:
            if node.target in traits.IDENTITIES:
                self._digests[node] = self._text(node.args[0])
                continue
            if is_number(node):
                text = self._text(value_of(node))
            elif node.op == "placeholder":
                position = aot.input_position(node)
                text = f"{next(unnamed) if position is None else inputs[position]} {self._text(value_of(node))}"
            elif node.op == "get_attr":
                text = _constant(attribute(node))
            elif op_name(node) == "fxgraft::prepare":  # Its last argument is a number of this process's.
                text = f"prepare {self._text(node.args[:2])}"
            else:
                text = f"{op_name(node)} {self._text((node.args, node.kwargs))}"
            self._digests[node] = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
            if node.op not in ("placeholder", "get_attr") and not is_number(node) and not effects.is_view(node):
                self._calls.append((self._digests[node], node))

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(digest for digest, _ in self._calls).encode()).hexdigest()

    def first_difference(self, other: Listing) -> fx.Node | None:
        """Return this graph's first step that is not the other's."""
        pairs = zip(self._calls, other._calls, strict=False)
        return next((node for (mine, node), (others, _) in pairs if mine != others), None)

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._digests[value]
        if isinstance(value, (list, tuple)):
            return f"({' '.join(map(self._text, value))})"
        if isinstance(value, dict):
            return self._text(sorted(value.items()))
        if isinstance(value, torch.Tensor):
            return f"{value.dtype} {value.device} {self._text(value.shape)}"
        if isinstance(value, fakes.SYMBOLIC):
            return "dynamic" if fakes.symbols_in(value) else repr(fakes.to_sympy(value))
        return constant_name(value).partition(" at ")[0]


def _constant(value: Any) -> str:
    if isinstance(value, fx.GraphModule):
        return Listing(value).digest
    is_real = isinstance(value, torch.Tensor) and not isinstance(value, fakes.FakeTensor)
    return tensor_digest(value) if is_real else type(value).__name__
