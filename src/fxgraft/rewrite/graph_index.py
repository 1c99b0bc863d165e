"""The terms of one graph, read on demand and kept while rules edit it."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import fx

from fxgraft._torch.operators import OpOverload, schema_of
from fxgraft.graph import called_op, effects
from fxgraft.graph.meta import BACKWARD
from fxgraft.graph.values import value_of
from fxgraft.rewrite.forms import MATMUL, forms_of, kinds_of
from fxgraft.rewrite.terms import Form, Ref, Term, looks_at, seen_through


class GraphIndex:
    """An index finds a graph's terms. `given` has a pattern's parameters stand for values of another graph."""

    def __init__(self, graph: fx.Graph, given: Mapping[fx.Node, Ref] | None = None) -> None:
        self.graph = graph
        self._refs: dict[fx.Node, Ref] = dict(given or {})
        self._nodes_by_op: dict[Any, list[fx.Node]] | None = None
        self._writers: list[fx.Node] | None = None
        self._readers: dict[str, defaultdict[str, set[fx.Node]]] = {}
        self._unlisted: set[fx.Node] = set()

    def ref(self, node: fx.Node) -> Ref:
        if (found := self._refs.get(node)) is None:
            source = seen_through(node)
            parent = None if source is None else self.ref(source)
            found = self._refs[node] = Ref(node, parent.term if parent else Term(node), value_of(node), parent)
        return found

    def forms(self, term: Term) -> list[Form]:
        if term.forms is None:
            term.forms = forms_of(term.node, self.ref)
        return term.forms

    def operands(self, term: Term) -> tuple[Any, ...]:
        """Return the operands of a term in its first form. An input has none."""
        return next((form.operands for form in self.forms(term)), ())

    def nodes(self, kind: str | None = None) -> list[fx.Node]:
        """Return the forward nodes that may be read as `kind`, in order."""
        lists = [nodes for op, nodes in self._by_op().items() if kind is None or kind in kinds_of(op)]
        return sorted(node for nodes in lists for node in nodes if _is_forward(node))

    def readers(self, kind: str, operands: Collection[str]) -> list[fx.Node]:
        """Return those of `nodes(kind)` that may have an operand of each of these kinds."""
        if not operands:
            return self.nodes(kind)
        if kind not in self._readers:
            self._readers[kind] = defaultdict(set)
            self._unlisted.update(self.nodes(kind))
        while self._unlisted:
            self._list_as_reader(self._unlisted.pop())
        return sorted(filter(_is_forward, set.intersection(*(self._readers[kind][operand] for operand in operands))))

    def writers(self, after: fx.Node, before: fx.Node) -> list[fx.Node]:
        """Return the nodes between two others that write in place."""
        if self._writers is None:
            lists = self._by_op().items()
            mutable = [nodes for op, nodes in lists if isinstance(op, OpOverload) and schema_of(op).is_mutable]
            self._writers = sorted(node for nodes in mutable for node in nodes if effects.written(node))
        between = self._writers[bisect.bisect_right(self._writers, after) : bisect.bisect_left(self._writers, before)]
        return list(filter(is_live, between))

    def added(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes if self._nodes_by_op is not None else ():
            if node.op == "call_function" and BACKWARD not in node.meta:
                self._by_op().setdefault(called_op(node), []).append(node)
                if self._readers:
                    self._unlisted.add(node)
                if self._writers is not None and effects.written(node):
                    self._writers = None

    def reread(self, node: fx.Node) -> None:
        self._unlisted.add(node)
        if node in self._refs and self._refs[node].parent is None:
            self._refs[node].term.forms = None

    def changed(self, node: fx.Node) -> None:
        """Read afresh whatever reads `node`, which has taken another's place."""
        for user in node.users:
            self.reread(user)
        for view in looks_at(node):
            self._refs.pop(view, None)
            self.changed(view)

    def _by_op(self) -> dict[Any, list[fx.Node]]:
        if self._nodes_by_op is None:
            self._nodes_by_op = {}
            self.added(self.graph.nodes)
        return self._nodes_by_op

    def _list_as_reader(self, node: fx.Node) -> None:
        own = kinds_of(called_op(node)) if node.op == "call_function" and BACKWARD not in node.meta else frozenset()
        if own.isdisjoint(self._readers) or not is_live(node):
            return
        sources = [self.ref(source).term.node for source in node.all_input_nodes]
        read = {kind for source in sources if source.op == "call_function" for kind in kinds_of(called_op(source))}
        if MATMUL in own:  # The parts of an `addmm` read one another.
            read |= own
        for kind, operand in itertools.product(own.intersection(self._readers), read):
            self._readers[kind][operand].add(node)


def is_live(node: fx.Node) -> bool:
    """Return whether the node is still in its graph."""
    return node.prev.next is node


def _is_forward(node: fx.Node) -> bool:
    return is_live(node) and BACKWARD not in node.meta
