"""Choosing kernels in a graph and in each distinct piece, and adding the inputs that those want prepared."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxgraft.graph import edit
from fxgraft.graph.meta import WEIGHT
from fxgraft.graph.values import value_of
from fxgraft.kernels.conv.epilogue import fold_epilogues, overwrite_addends
from fxgraft.kernels.conv.memory_order import keep_channels_last
from fxgraft.kernels.linear.side_by_side import merge_linears
from fxgraft.kernels.offers import FOR_GRAPHS, FOR_PIECES, with_sites
from fxgraft.observer import Piece
from fxgraft.passes.hoist import Hoisted, add_input, hoist_preparations
from fxgraft.pieces.share import piece_of
from fxgraft.tune.allowance import Allowance
from fxgraft.tune.autotuner import Autotuner


def tune_graph(module: fx.GraphModule, autotuner: Autotuner, allowance: Allowance) -> list[Hoisted]:
    """Choose for the sites that a cut into pieces could part. Return how to make the inputs that the graph gains."""
    graph = module.graph
    if not (offers := [*autotuner.offers, *with_sites(FOR_GRAPHS, graph)]):
        return []
    weights = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node.meta.get(WEIGHT)}
    for node, at in weights.items():
        node.meta[WEIGHT] = at in allowance.positions
    autotuner.choose_for_sites(graph, offers, allowance)
    keep_channels_last(graph)
    fold_epilogues(graph)
    hoisted = hoist_preparations(module, is_tuned=True)
    overwrite_addends(graph)
    for node in weights:
        node.meta[WEIGHT] = True
    return hoisted


def tune_pieces(
    outer: fx.Graph, pieces: Sequence[Piece], autotuner: Autotuner, allowance: Allowance
) -> tuple[list[Piece], list[Hoisted]]:
    """Return the pieces with their kernels, and how to make the inputs that the outer graph has gained for them."""
    positions = {node: at for at, node in enumerate(outer.find_nodes(op="placeholder"))}
    last: Any = next(reversed(positions), None)
    known: dict[Hashable, tuple[Piece, list[Hoisted]]] = {}
    tuned, hoisted = [], []
    for piece in pieces:
        args: Any = piece.call.args
        marks = tuple(positions.get(arg) in allowance.positions for arg in args)
        if (key := (piece.key, piece.symbols, marks)) not in known:
            known[key] = _tune(piece, marks, autotuner, allowance)
        result, steps = known[key]
        hoisted += [replace(step, weights=tuple(positions[args[at]] for at in step.weights)) for step in steps]
        for node in result.graph.graph.find_nodes(op="placeholder")[len(args) :]:
            piece.call.args += (last := add_input(last, value_of(node)),)
        tuned.append(replace(result, call=piece.call))
    return tuned, hoisted


def _tune(
    piece: Piece, marks: Sequence[bool], autotuner: Autotuner, allowance: Allowance
) -> tuple[Piece, list[Hoisted]]:
    module = edit.working_copy(piece.graph)
    for node, is_weight in zip(module.graph.find_nodes(op="placeholder"), marks, strict=True):
        node.meta[WEIGHT] = is_weight
    autotuner.choose_for_sites(module.graph, with_sites(FOR_PIECES, module.graph), allowance)
    hoisted = hoist_preparations(module, is_tuned=True)
    merge_linears(module.graph)
    autotuner.choose_at_first_call(module.graph)
    return piece_of(module, piece.call), hoisted
