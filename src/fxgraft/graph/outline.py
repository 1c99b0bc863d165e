"""Moving runs of nodes into modules of their own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx, nn

from fxgraft._torch import fakes
from fxgraft.graph import edit, effects
from fxgraft.graph.meta import FROM_BASE
from fxgraft.graph.values import is_number, value_of


def is_free(node: fx.Node) -> bool:
    """Return whether a node of a lowered graph is a constant, a view or arithmetic on sizes."""
    if node.op == "get_attr" or effects.is_view(node) or FROM_BASE in node.meta:
        return True
    return node.op == "call_function" and all(map(is_number, (node, *node.all_input_nodes)))


def outline(
    module: fx.GraphModule,
    groups: Sequence[Sequence[fx.Node]],
    free: Callable[[fx.Node], bool] = is_free,
    prefix: str = "piece",
) -> fx.GraphModule:
    """Return a module that calls a child for each group, `piece_0` and so on, and holds the other nodes itself.

    A group is a run of neighbours, in order. `free` nodes belong to none: each is made again wherever it is used, so
    that a write through a view reaches its base, and no child takes or returns two values that share storage. An item
    of a tuple goes with the tuple. Each child also takes every size symbol that it depends on.
    """
    home: dict[fx.Node, Hashable] = {node: index for index, group in enumerate(groups) for node in group}
    loose = {node for node in module.graph.nodes if node.op not in ("placeholder", "output") and free(node)}
    regions: dict[Hashable, edit.Region] = {index: edit.Region(loose.__contains__) for index in range(len(groups))}
    order: list[fx.Node | edit.Region] = []
    rest = edit.Region(loose.__contains__)
    for node in _items_after_tuples(module.graph, loose):
        if _is_item(node, loose):
            home[node] = home.get(node.args[0])  # type: ignore[arg-type]
        region = regions.get(home.get(node), rest)
        if region is rest:
            order.append(node)
        elif not region.nodes:
            order.append(region)
        region.add(node)
    wanted = {node for region in (rest, *regions.values()) for node in region.inputs}
    return _Top(loose, prefix).build(order, wanted)


def _is_item(node: fx.Node, loose: set[fx.Node]) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return (
        isinstance(source, fx.Node)
        and source.op != "placeholder"
        and source not in loose
        and isinstance(value_of(source), (tuple, list))
        and not isinstance(node.args[1], fx.Node)
    )


def _items_after_tuples(graph: fx.Graph, loose: set[fx.Node]) -> list[fx.Node]:
    def with_items(node: fx.Node) -> list[fx.Node]:
        items = [user for user in node.users if user not in loose and _is_item(user, loose) and user.args[0] is node]
        return [node, *(node for item in sorted(items) for node in with_items(item))]

    leaders = [node for node in graph.nodes if node not in loose and not _is_item(node, loose)]
    return [node for leader in leaders for node in with_items(leader)]


class _Top:
    """This builds the outer module."""

    def __init__(self, loose: set[fx.Node], prefix: str) -> None:
        self._loose, self._prefix = loose, prefix
        self._graph, self._owner = fx.Graph(), nn.Module()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._numbers: dict[sympy.Symbol, fx.Node] = {}
        self._dims: dict[sympy.Symbol, tuple[fx.Node, int]] = {}
        self._children = 0

    def build(self, order: Sequence[fx.Node | edit.Region], wanted: set[fx.Node]) -> fx.GraphModule:
        for entry in order:
            if isinstance(entry, edit.Region):
                self._call(entry, [node for node in entry.nodes if node in wanted and node not in self._loose])
            else:
                self._copy(entry)
        return fx.GraphModule(self._owner, self._graph)

    def _copy(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self._define(node, edit.copy_node(node, self._graph, self._owner, self._copy))
        return self._copies[node]

    def _define(self, node: fx.Node, copy: fx.Node) -> None:
        self._copies[node] = copy
        value = value_of(node)
        if isinstance(value, torch.SymInt):
            self._numbers.setdefault(fakes.to_sympy(value), copy)
        elif isinstance(value, torch.Tensor) and fakes.symbols_in(value):
            for dim, size in enumerate(value.shape):
                self._dims.setdefault(fakes.to_sympy(size), (copy, dim))

    def _call(self, region: edit.Region, outputs: list[fx.Node]) -> None:
        child = edit.extract(region.nodes, list(region.inputs), outputs)
        args = [self._copies[node] for node in region.inputs]
        given = {fakes.to_sympy(value_of(node)) for node in region.inputs if isinstance(value_of(node), torch.SymInt)}
        symbols = [symbol for node in (*region.inputs, *region.nodes) for symbol in fakes.symbols_in(value_of(node))]
        with child.graph.inserting_before(next(node for node in child.graph.nodes if node.op != "placeholder")):
            for symbol in dict.fromkeys(symbols):
                if symbol not in given and (source := self._number(symbol)) is not None:
                    child.graph.placeholder(f"arg{len(args)}").meta["val"] = value_of(source)
                    args.append(source)
        name = f"{self._prefix}_{self._children}"
        self._children += 1
        setattr(self._owner, name, child)
        call = self._graph.call_module(name, tuple(args))
        call.meta["val"] = tuple(map(value_of, outputs))
        items = edit.items_of(call, [edit.provenance(node) | {"val": value_of(node)} for node in outputs])
        for node, item in zip(outputs, items, strict=True):
            self._define(node, item)

    def _number(self, symbol: sympy.Symbol) -> fx.Node | None:
        if symbol not in self._numbers and symbol in self._dims:
            tensor, dim = self._dims[symbol]
            size: Any = self._graph.call_function(torch.ops.aten.sym_size.int, (tensor, dim))
            size.meta["val"] = value_of(tensor).shape[dim]
            self._numbers[symbol] = size
        return self._numbers.get(symbol)
