"""Putting back the copies that Inductor drops, where a write would then overwrite a value that is yet to be read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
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
    """Put back each `clone` without which an op would write in place what another of its arguments reads."""
    for node in graph.nodes:
        if node.target in _STORES:
            if readers := _sharing(node.args[1:], [effects.root(node.all_input_nodes[0])]):
                node.args = node.args[0], *_with_copies(node, node.args[1:], readers)
        elif is_wrapped_write(node):
            _write_copies_of_parts(node)
            if meta.has_custom(node, meta.OVERLAPS):
                continue
            for name, readers in _overlapping(node, list(wrappers.bases(node).values())).items():
                node.update_kwarg(name, _with_copies(node, node.kwargs[name], readers))


def _write_copies_of_parts(write: fx.Node) -> None:
    """Copy each part of a tensor that is written, as Inductor would copy it from the start of its storage."""
    for path, base in wrappers.bases(write).items():
        whole = value_of(effects.root(base))
        if isinstance(whole, torch.Tensor) and fakes.to_sympy(value_of(base).numel()) != fakes.to_sympy(whole.numel()):
            with write.graph.inserting_before(write):
                wrappers.set_base(write, path, edit.call(write, aten.clone.default, base))


def _with_copies(node: fx.Node, argument: Any, readers: Iterable[fx.Node]) -> Any:
    """Return an argument of `node`, with a new copy in the place of each of the `readers`."""
    with node.graph.inserting_before(node):
        copies = {reader: edit.call(node, aten.clone.default, reader) for reader in dict.fromkeys(readers)}
    return fx.node.map_arg(argument, lambda given: copies.get(given, given))


def _sharing(argument: Any, roots: Collection[fx.Node]) -> list[fx.Node]:
    return [leaf for leaf in fakes.tree_leaves(argument) if isinstance(leaf, fx.Node) and effects.root(leaf) in roots]


def _overlapping(node: fx.Node, written: Sequence[fx.Node]) -> dict[str, list[fx.Node]]:
    """Return, by argument, the tensors that a call only reads, and that share storage with those it writes."""
    roots = set(map(effects.root, written))
    read = dict(arguments(node)) if roots else {}
    for mutated in operators.written_arguments(called_op(node)):
        read.pop(mutated.name, None)
    return {name: readers for name, given in read.items() if (readers := _sharing(given, roots))}
