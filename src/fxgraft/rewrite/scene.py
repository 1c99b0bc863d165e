"""The terms of one graph, read on demand and kept while rules edit it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from fxgraft.graph import called_op
from fxgraft.graph.values import value_of
from fxgraft.lower.training import BACKWARD
from fxgraft.rewrite.forms import forms_of, kinds_of
from fxgraft.rewrite.terms import Form, Ref, Term, looks_at, seen_through


class Scene:
    """`given` has some nodes stand for values of another scene: a pattern's parameters for a site's inputs."""

    def __init__(self, graph: fx.Graph, given: Mapping[fx.Node, Ref] | None = None) -> None:
        self.graph = graph
        self._refs: dict[fx.Node, Ref] = dict(given or {})
        self._index: dict[Any, list[fx.Node]] | None = None

    def ref(self, node: fx.Node) -> Ref:
        found = self._refs.get(node)
        if found is None:
            source = seen_through(node)
            parent = None if source is None else self.ref(source)
            found = self._refs[node] = Ref(node, parent.term if parent else Term(node), value_of(node), parent)
        return found

    def forms(self, term: Term) -> list[Form]:
        if term.forms is None:
            term.forms = forms_of(term.node, self.ref)
        return term.forms

    def nodes(self, kind: str | None = None) -> list[fx.Node]:
        """The forward nodes that may be read as `kind`, in order."""
        if self._index is None:
            self._index = {}
            self.added(self.graph.nodes)
        lists = [nodes for op, nodes in self._index.items() if kind is None or kind in kinds_of(op)]
        return sorted(node for nodes in lists for node in nodes if is_live(node))

    def added(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes if self._index is not None else ():
            if node.op == "call_function" and BACKWARD not in node.meta:
                self._index.setdefault(called_op(node), []).append(node)  # type: ignore[union-attr]

    def reread(self, node: fx.Node) -> None:
        if node in self._refs and self._refs[node].parent is None:
            self._refs[node].term.forms = None

    def changed(self, node: fx.Node) -> None:
        """Read afresh whatever reads `node`, which has taken another's place."""
        for user in node.users:
            self.reread(user)
        for view in looks_at(node):
            self._refs.pop(view, None)
            self.changed(view)


def is_live(node: fx.Node) -> bool:
    """Whether the node is still in its graph."""
    return node.prev.next is node
