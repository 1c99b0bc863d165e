"""What a rule found: the sites where it fires, and the near misses where it does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxgraft.graph import edit
from fxgraft.graph.source import where
from fxgraft.graph.values import value_of
from fxgraft.lower.training import BACKWARD
from fxgraft.observer import Where
from fxgraft.rewrite.terms import seen_through


@dataclass(frozen=True)
class Result:
    """Which output of the replacement takes a node's place, and what gives it the node's shape and strides."""

    node: fx.Node
    index: int
    adjust: fx.GraphModule | None


@dataclass(frozen=True)
class Site:
    """Nodes that compute a pattern, with the replacement traced for them."""

    nodes: Sequence[fx.Node]
    """In the graph's order."""
    arguments: Sequence[fx.Node]
    """What the replacement takes."""
    replacement: fx.GraphModule
    results: Sequence[Result]
    floats: Sequence[torch.SymFloat]
    """Python floats that Dynamo left open, and that the replacement has as constants."""

    @property
    def where(self) -> Where:
        return where(self.outputs[0])

    @property
    def inputs(self) -> list[fx.Node]:
        """All that the site or its replacement reads."""
        inside = set(self.nodes)
        read = [source for node in self.nodes for source in node.all_input_nodes if source not in inside]
        return list(dict.fromkeys([*self.arguments, *read]))

    @property
    def outputs(self) -> list[fx.Node]:
        return [each.node for each in self.results]

    def private_nodes(self) -> set[fx.Node]:
        """The nodes, less the views and casts that the forward pass reads elsewhere too."""
        private, outputs = set(self.nodes), self.outputs
        for node in reversed(self.nodes):
            shared = any(user not in private and BACKWARD not in user.meta for user in node.users)
            if shared and node not in outputs and seen_through(node) is not None:
                private.remove(node)
        return private

    def before(self) -> fx.GraphModule:
        """The site alone, from `inputs` to `outputs`."""
        return edit.extract(self.nodes, self.inputs, self.outputs)

    def after(self) -> fx.GraphModule:
        """The replacement alone, from `inputs` to `outputs`."""
        graph = fx.Graph()
        given = {node: graph.placeholder(f"arg{position}") for position, node in enumerate(self.inputs)}
        for node, placeholder in given.items():
            placeholder.meta["val"] = value_of(node)
        output = graph.output(())
        module = fx.GraphModule(nn.Module(), graph)
        with graph.inserting_before(output):
            output.args = (tuple(self.emit(graph, [given[node] for node in self.arguments], {})[0]),)
        module.recompile()
        return module

    def emit(
        self, graph: fx.Graph, arguments: Sequence[fx.Node], meta: Mapping[str, Any]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """Add the replacement at the insertion point. Gives a node for each output, and all the new nodes."""
        values, copies = edit.inline(graph, self.replacement, arguments, meta)
        outputs, added = [], list(copies.values())
        for result in self.results:
            value = values[result.index]
            if result.adjust is not None:
                (value,), copies = edit.inline(graph, result.adjust, [value], meta)
                added.extend(copies.values())
            outputs.append(value)
        return outputs, added
