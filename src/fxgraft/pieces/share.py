"""The pieces that a compiler gets, and which of them can run the same code."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import effects
from fxgraft.graph.identity import identify
from fxgraft.graph.outline import is_free, outline
from fxgraft.graph.repeats import find_layers
from fxgraft.graph.split_marks import is_outside, runs_between
from fxgraft.graph.traits import is_aten
from fxgraft.graph.values import attribute, mode_of, value_of
from fxgraft.observer import Code, Piece


def cut_into_pieces(module: fx.GraphModule, share: bool) -> tuple[fx.GraphModule, list[Piece]]:
    """Cut a lowered graph at the nodes marked as outside and, if `share`, between repeated layers."""
    graph = module.graph
    runs = runs_between(graph, lambda node: is_outside(node) and not is_free(node))
    # What is known about a size that depends on data is known only to the piece that made it.
    if share and not any(fakes.depends_on_data(value_of(node)) for node in graph.nodes):
        runs = [part for run in runs for part in _between_layers(run, len(graph.nodes))]
    outer = outline(module, runs)
    calls = outer.graph.find_nodes(op="call_module")
    return outer, [piece_of(attribute(call), call) for call in calls]


def piece_of(module: fx.GraphModule, call: fx.Node) -> Piece:
    return Piece(module, *identify(module), call)


def _between_layers(run: list[fx.Node], total: int) -> list[list[fx.Node]]:
    stacks = find_layers(run, total, is_free)
    starts = {layer[0] for stack in stacks for layer in stack}
    ends = {stack[-1][-1] for stack in stacks}
    parts: list[list[fx.Node]] = [[]]
    for node in run:
        if node in starts:
            parts.append([])
        parts[-1].append(node)
        if node in ends:
            parts.append([])
    return parts


def compile_once(build: Callable[[Piece], Code], pieces: Sequence[Piece]) -> list[Code]:
    """Return the code for each piece, with `build` called once for each that differs from those before it.

    The largest comes first, so that the longest C++ build has the other pieces' compiles to run beside.
    """
    built: dict[str, list[tuple[Piece, Code]]] = {}
    codes: dict[int, Code] = {}
    for index, piece in sorted(enumerate(pieces), key=lambda entry: -len(entry[1].graph.graph.nodes)):
        mode = mode_of(piece.graph.graph)
        earlier = built.setdefault(piece.key, [])
        fitting = (code for other, code in earlier if fakes.carry_guards(mode, other.symbols, piece.symbols))
        if (code := next(fitting, None)) is None:
            earlier.append((piece, code := build(piece)))
        codes[index] = code
    return [codes[index] for index in range(len(pieces))]


def runs_only(pieces: Sequence[Piece]) -> bool:
    """Return whether the outer graph computes nothing but these pieces, and views."""
    calls = {piece.call for piece in pieces}
    nodes = [node for piece in pieces[:1] for node in piece.call.graph.nodes if node.op.startswith("call_")]
    return all(
        node in calls or node.target is operator.getitem or (is_aten(node.target) and effects.viewed(node))
        for node in nodes
    )
