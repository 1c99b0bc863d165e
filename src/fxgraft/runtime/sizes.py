"""Extra compiles of each piece, for some values of the dynamic size."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import edit, symbols
from fxgraft.graph.values import mode_of, value_of
from fxgraft.observer import Code, Piece
from fxgraft.pieces.share import piece_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BySize:
    """Runs the code for the size that is its argument at `position`, or else the general one."""

    position: int
    general: Code
    special: dict[int, Code]

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.special.get(args[self.position], self.general)(*args)


def checked(sizes: Iterable[int]) -> tuple[int, ...]:
    given = tuple(sizes) if isinstance(sizes, Iterable) else None
    if given is None or not all(hasattr(size, "__index__") and type(size) is not bool and size > 0 for size in given):
        raise ValueError(f"sizes must be a list of positive integers, not {sizes!r}")
    return tuple(sorted(set(map(operator.index, given))))


def dynamic_size(graph: fx.Graph) -> sympy.Symbol | None:
    """Return the first dynamic dimension of the first input that has one, or else the first dynamic integer."""
    values = [value_of(node) for node in graph.find_nodes(op="placeholder")]
    numbers = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape] + values
    dynamic = [size for size in numbers if isinstance(size, torch.SymInt) and not fakes.depends_on_data(size)]
    return next((size for size in map(fakes.to_sympy, dynamic) if isinstance(size, sympy.Symbol)), None)


def specialise(
    pieces: Sequence[Piece],
    codes: Sequence[Code],
    symbol: sympy.Symbol | None,
    sizes: Sequence[int],
    compile_all: Callable[[list[Piece]], list[Code]],
) -> list[Code]:
    """Return each piece's code, joined by one for each size. Other dynamic sizes stay dynamic in those."""
    positions = {index: at for index, piece in enumerate(pieces) if (at := _position(piece, symbol)) is not None}
    if not positions:
        return list(codes)
    identities = {index: (pieces[index].key, pieces[index].symbols) for index in positions}
    distinct: dict[Hashable, Piece] = {}
    for index, identity in identities.items():
        distinct.setdefault(identity, pieces[index])
    special: dict[int, dict[int, Code]] = {index: {} for index in positions}
    for size in sizes:
        if not symbols.may_be(mode_of(pieces[min(positions)].graph.graph), symbol, size):
            log.info("No compile for the size %d, which this graph was not captured for", size)
            continue
        codes_at_size = compile_all([_fixed(piece, symbol, size) for piece in distinct.values()])
        compiled = dict(zip(distinct, codes_at_size, strict=True))
        for index in positions:
            special[index][size] = compiled[identities[index]]
    return [BySize(positions[i], code, special[i]) if special.get(i) else code for i, code in enumerate(codes)]


def _position(piece: Piece, symbol: sympy.Symbol | None) -> int | None:
    graph = piece.graph.graph
    if symbol is None or any(fakes.depends_on_data(value_of(node)) for node in graph.nodes):
        return None
    values = enumerate(map(value_of, graph.find_nodes(op="placeholder")))
    return next((at for at, size in values if isinstance(size, torch.SymInt) and fakes.to_sympy(size) == symbol), None)


def _fixed(piece: Piece, symbol: sympy.Symbol, size: int) -> Piece:
    module = edit.working_copy(piece.graph)
    mode = mode_of(module.graph)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            node.meta["val"] = symbols.fixed(value_of(node), mode, symbol, size)
            if type(value_of(node)) is int:  # Inductor would take an input for a dynamic size again.
                node.replace_all_uses_with(value_of(node))
        elif node.op == "call_function":
            edit.infer(node)
    return piece_of(module, piece.call)
