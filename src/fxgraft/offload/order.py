"""Which calls must run before which: edges, and the order that writes and effects add."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import effects, traits
from fxgraft.graph.values import value_of
from fxgraft.offload.kinds import Kind, has_effect

Needs = dict[fx.Node, list[fx.Node]]


def needs_of(kinds: Mapping[fx.Node, Kind], placed: Collection[fx.Node], declared: bool) -> Needs:
    """Return for every `placed` node, in the graph's order, the placed nodes that it must follow.

    Unless all aliasing is `declared`, a write is taken to reach every tensor.
    """
    sources: dict[fx.Node, list[fx.Node]] = {}
    needs: Needs = {}
    memory = _Memory(declared) if Kind.WRITE in kinds.values() else None
    last_effect: list[fx.Node] = []
    for node, kind in kinds.items():
        found = [earlier for source in node.all_input_nodes for earlier in sources[source]]
        if node not in placed:
            sources[node] = list(dict.fromkeys(found)) if len(found) > 1 else found
            continue
        sources[node] = [node]
        if memory is not None and (kind is not Kind.VIEW or not declared):
            found += memory.use(node, kind is Kind.WRITE)
        if kind is Kind.CHECK or (kind is Kind.COMPUTE and has_effect(node)) or _is_foreign_write(node, kind):
            found += last_effect
            last_effect = [node]
        needs[node] = list(dict.fromkeys(found))
    return needs


def _is_foreign_write(node: fx.Node, kind: Kind) -> bool:
    return kind is Kind.WRITE and (not traits.is_aten(node.target) or effects.is_random(node))


class _Memory:
    """This orders the uses of a storage: a read follows the last write, and a write every use since then."""

    def __init__(self, declared: bool) -> None:
        self._declared = declared
        self._writer: dict[Hashable, fx.Node] = {}
        self._readers: dict[Hashable, list[fx.Node]] = {}
        self._storages: dict[fx.Node, Hashable] = {}

    def use(self, node: fx.Node, writes: bool) -> list[fx.Node]:
        read = self._of(node.all_input_nodes)
        written = self._of(effects.written(node)) if writes else []
        before = [self._writer[storage] for storage in read if storage in self._writer]
        for storage in written:
            before += self._readers.pop(storage, ())
            self._writer[storage] = node
        for storage in read:
            if storage not in written:
                self._readers.setdefault(storage, []).append(node)
        return before

    def _of(self, nodes: Iterable[fx.Node]) -> list[Hashable]:
        return list(dict.fromkeys(map(self._storage, nodes))) if self._declared else ["any"]

    def _storage(self, node: fx.Node) -> Hashable:
        if node not in self._storages:
            root = effects.root(node)
            value = value_of(root)
            # Inputs that overlap show it only in their values.
            is_input = root.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor)
            storage = fakes.storage_of(value) if is_input else None
            self._storages[node] = root if storage is None else storage.cdata
        return self._storages[node]
