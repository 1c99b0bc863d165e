"""What a rule found: the sites where it fires, and the near misses where it does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft.graph import edit, effects
from fxgraft.graph.source import where
from fxgraft.observer import Where
from fxgraft.rewrite.terms import seen_through


@dataclass(frozen=True)
class SiteOutput:
    """This says which output of the replacement takes a node's place, and what gives it its shape and strides."""

    node: fx.Node
    index: int
    adjust: fx.GraphModule | None


@dataclass(frozen=True)
class Site:
    """A site holds the nodes that compute a pattern, and the replacement traced for them."""

    nodes: Sequence[fx.Node]
    """In the graph's order."""
    arguments: Sequence[fx.Node]
    """What the replacement takes."""
    replacement: fx.GraphModule
    results: Sequence[SiteOutput]
    floats: Sequence[torch.SymFloat]
    """Python floats that Dynamo left open, and that the replacement has as constants."""

    @property
    def where(self) -> Where:
        return where(self.outputs[0])

    @property
    def inputs(self) -> list[fx.Node]:
        """Return all that the site or its replacement reads."""
        return list(dict.fromkeys([*self.arguments, *edit.boundary(self.nodes)[0]]))

    @property
    def outputs(self) -> list[fx.Node]:
        return [result.node for result in self.results]

    def private_nodes(self) -> set[fx.Node]:
        """Return the nodes, less the views and casts that the forward pass reads elsewhere too."""
        private, outputs = set(self.nodes), self.outputs
        for node in reversed(self.nodes):
            shared = not private.issuperset(effects.forward_users(node))
            if shared and node not in outputs and seen_through(node) is not None:
                private.remove(node)
        return private

    def before(self) -> fx.GraphModule:
        """Return the site alone, from `inputs` to `outputs`."""
        return edit.extract(self.nodes, self.inputs, self.outputs)

    def after(self) -> fx.GraphModule:
        """Return the replacement alone, from `inputs` to `outputs`."""
        module = edit.extract((), self.inputs, ())
        given, output = dict(zip(self.inputs, module.graph.nodes, strict=False)), module.graph.output_node()
        with module.graph.inserting_before(output):
            output.args = (tuple(self.emit(module.graph, [given[node] for node in self.arguments], {})[0]),)
        return module

    def emit(
        self, graph: fx.Graph, arguments: Sequence[fx.Node], meta: Mapping[str, Any]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """Add the replacement at the insertion point. Return a node for each output, and all the new nodes."""
        values, copies = edit.inline(graph, self.replacement, arguments, meta)
        outputs, added = [], list(copies.values())
        for result in self.results:
            value = values[result.index]
            if result.adjust is not None:
                (value,), copies = edit.inline(graph, result.adjust, [value], meta)
                added.extend(copies.values())
            outputs.append(value)
        return outputs, added
