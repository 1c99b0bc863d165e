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
from fxgraft.observer import Code, Piece, Run
from fxgraft.offload.options import OffloadError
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


@dataclass(frozen=True)
class RunBySize:
    """Runs the graph for the size that is its input at `position`, or else the general one, or says why it cannot."""

    position: int
    general: Run | str
    special: dict[int, Run]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        run = self.special.get(inputs[self.position], self.general)
        if isinstance(run, str):
            raise OffloadError(f"The size {inputs[self.position]} is not one of sizes={list(self.special)}, and {run}")
        return run(inputs)


def graphs_by_size(module: fx.GraphModule, sizes: Sequence[int]) -> tuple[int, dict[int, fx.GraphModule]]:
    """Return which input is the dynamic size, and a copy of the whole graph for each value of it among `sizes`."""
    symbol = dynamic_size(module.graph)
    if (position := _position(module.graph, symbol)) is None:
        return 0, {}
    return position, {size: _fixed(module, symbol, size) for size in sizes if _may_be(module.graph, symbol, size)}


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
    found = [_position(piece.graph.graph, symbol) for piece in pieces]
    positions = {index: at for index, at in enumerate(found) if at is not None}
    if not positions:
        return list(codes)
    identities = {index: (pieces[index].key, pieces[index].symbols) for index in positions}
    distinct: dict[Hashable, Piece] = {}
    for index, identity in identities.items():
        distinct.setdefault(identity, pieces[index])
    special: dict[int, dict[int, Code]] = {index: {} for index in positions}
    for size in sizes:
        if not _may_be(pieces[min(positions)].graph.graph, symbol, size):
            continue
        fixed = [piece_of(_fixed(piece.graph, symbol, size), piece.call) for piece in distinct.values()]
        codes_at_size = compile_all(fixed)
        compiled = dict(zip(distinct, codes_at_size, strict=True))
        for index in positions:
            special[index][size] = compiled[identities[index]]
    return [BySize(positions[i], code, special[i]) if special.get(i) else code for i, code in enumerate(codes)]


def _may_be(graph: fx.Graph, symbol: sympy.Symbol, size: int) -> bool:
    if not (may_be := symbols.may_be(mode_of(graph), symbol, size)):
        log.info("No compile for the size %d, which this graph was not captured for", size)
    return may_be


def _position(graph: fx.Graph, symbol: sympy.Symbol | None) -> int | None:
    if symbol is None or any(fakes.depends_on_data(value_of(node)) for node in graph.nodes):
        return None
    values = enumerate(map(value_of, graph.find_nodes(op="placeholder")))
    return next((at for at, size in values if isinstance(size, torch.SymInt) and fakes.to_sympy(size) == symbol), None)


def _fixed(general: fx.GraphModule, symbol: sympy.Symbol, size: int) -> fx.GraphModule:
    module = edit.working_copy(general)
    mode = mode_of(module.graph)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            node.meta["val"] = symbols.fixed(value_of(node), mode, symbol, size)
        elif node.op == "call_function":
            edit.infer(node)
        if type(value_of(node)) is int and not node.all_input_nodes:  # Inductor would take it for a dynamic size again.
            node.replace_all_uses_with(value_of(node))
    edit.erase_unused([node for node in module.graph.nodes if type(value_of(node)) is int])
    return module
