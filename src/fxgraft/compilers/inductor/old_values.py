"""Putting back the copies that Inductor drops, where a write would then overwrite a value that is yet to be read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, operators, wrappers
from fxgraft.graph import arguments, called_op, edit, effects, meta
from fxgraft.graph.effects import is_wrapped_write
from fxgraft.graph.traits import SCATTERED_VIEW
from fxgraft.graph.values import value_of

aten = torch.ops.aten

_STORES = (*SCATTERED_VIEW, aten.index_put.default, aten.scatter.src, aten.scatter_add.default)


def read_before_writing(graph: fx.Graph) -> None:
    """Where an input's old value is copied into an input, take a copy of it first.

    Lowering leaves no such graph, but Inductor can as it drops a `clone`.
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


def note_overlaps(graph: fx.Graph) -> None:
    """Before Inductor sees a graph, mark the calls that are meant to read what they write."""
    for node in graph.nodes:
        if effects.is_custom(node) and _overlapping(node, effects.written(node)):
            meta.set_custom(node, meta.OVERLAPS)


def keep_arguments_apart(graph: fx.Graph) -> None:
    """Inductor drops a `clone`, and then has an op write in place what another of its arguments looks at."""
    for node in graph.nodes:
        if node.target in _STORES:
            _store_a_copy(node)
        elif is_wrapped_write(node):
            _write_copies_of_parts(node)
            if meta.has_custom(node, meta.OVERLAPS):
                continue
            for name, readers in _overlapping(node, list(wrappers.bases(node).values())).items():
                with graph.inserting_before(node):
                    copies = {each: edit.call(node, aten.clone.default, each) for each in readers}
                node.update_kwarg(name, fx.node.map_arg(node.kwargs[name], lambda each: copies.get(each, each)))  # noqa: B023


def _write_copies_of_parts(write: fx.Node) -> None:
    """Lowering gives a write whole tensors. Inductor would copy a part from the start of its storage."""
    for path, base in wrappers.bases(write).items():
        whole = value_of(effects.root(base))
        if isinstance(whole, torch.Tensor) and fakes.to_sympy(value_of(base).numel()) != fakes.to_sympy(whole.numel()):
            with write.graph.inserting_before(write):
                wrappers.set_base(write, path, edit.call(write, aten.clone.default, base))


def _store_a_copy(store: fx.Node) -> None:
    base, *others = store.args
    for each in dict.fromkeys(fakes.tree_leaves(others)):
        if isinstance(each, fx.Node) and effects.root(each) is effects.root(store.all_input_nodes[0]):
            with store.graph.inserting_before(store):
                copies = {each: edit.call(store, aten.clone.default, each)}
            store.args = base, *fx.node.map_arg(store.args[1:], lambda node: copies.get(node, node))  # noqa: B023


def _overlapping(node: fx.Node, written: Sequence[fx.Node]) -> dict[str, list[fx.Node]]:
    """By argument, the tensors that a call only reads, and that share storage with those it writes."""
    roots = set(map(effects.root, written))
    read = dict(arguments(node)) if roots else {}
    for each in operators.written_arguments(called_op(node)):
        read.pop(each.name, None)
    found: dict[str, list[fx.Node]] = {}
    for name, given in read.items():
        for leaf in fakes.tree_leaves(given):
            if isinstance(leaf, fx.Node) and effects.root(leaf) in roots:
                found.setdefault(name, []).append(leaf)
    return found
