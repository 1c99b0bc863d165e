"""From what the recorder kept to the facts of a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxgraft.backend import Backend
from fxgraft.graph.effects import is_view
from fxgraft.graph.source import where
from fxgraft.report.records import Part
from fxgraft.report.report import Report
from fxgraft.rewrite import Rule
from fxgraft.testing.trials.frozen import all_nodes
from fxgraft.testing.watch.compile_trace import Built
from fxgraft.testing.watch.delegate_hook import as_given
from fxgraft.testing.watch.recorder import Recorder


def summarise(recorder: Recorder, backend: Backend) -> Report:
    traces, built = recorder.traces, recorder.built
    rules = [name for name, each in (backend.passes | backend.post_grad_passes).items() if isinstance(each, Rule)]
    sites = [each for trace in traces for each in trace.sites]
    counts, copies = Counter(each.rule for each in sites), sum((each.copies for each in traces), Counter[str]())
    codes = _code_numbers(built, shared=not backend.post_grad_passes)
    pieces = [piece for each in built for piece in each.pieces]
    blocks = [as_given(block) for each in built for block in each.blocks]
    return Report(
        matches={name: counts[name] for name in rules},
        sites=sites,
        refusals=[each for trace in traces for each in trace.refusals],
        copies={name: copies[name] for name in (*rules, *copies)},
        graphs=[each.record for each in built],
        pieces=len(pieces),
        unique_pieces=len(set(codes)),
        blocks=blocks,
        piece_map=[_part(f"piece {code}", piece.graph) for code, piece in zip(codes, pieces, strict=True)],
        block_map=[replace(_part(each.name, each.graph), ops=each.ops) for each in blocks],
        kernels=list({each.site: each for trace in traces for each in trace.choices}.values()),
        stage_seconds=dict(recorder.seconds),
    )


def nodes_after_last_pass(recorder: Recorder) -> list[fx.Node]:
    """Those of the forward pass. The backward stays the pattern's, so what a rule removes is still there."""
    return [node for each in recorder.built if each.role != "backward" for node in _last_nodes(each)]


def offloaded_nodes(recorder: Recorder) -> list[fx.Node]:
    blocks = [block for each in recorder.built if each.role != "backward" for block in each.blocks]
    return [node for block in blocks if block.delegate is not None for node in all_nodes(block.graph.graph)]


def _last_nodes(built: Built) -> list[fx.Node]:
    if built.blocks and not built.post_grad:
        # A block may hold an op's decomposition, and makes each view again that it reads.
        inside = [node for each in built.blocks for node in all_nodes(each.graph.graph) if not is_view(node)]
        return [*inside, *filter(is_view, built.record.final.graph.nodes)]
    if not built.post_grad:
        return all_nodes(built.record.final.graph)
    seen = {at: each.last for at, each in built.post_grad.items()}
    pieces = [seen.get(at) or piece.graph for at, piece in enumerate(built.pieces)]
    blocks = [each.graph for each in built.blocks if each.delegate is not None]
    return [*built.pieces[0].call.graph.nodes, *(node for each in pieces + blocks for node in all_nodes(each.graph))]


def _code_numbers(built: Sequence[Built], shared: bool) -> list[int]:
    """For each piece, the number of the code that runs it. Code is shared within a graph."""
    numbers: dict[Any, int] = {}
    keys = [(at, piece.key if shared else i) for at, each in enumerate(built) for i, piece in enumerate(each.pieces)]
    return [numbers.setdefault(key, len(numbers) + 1) for key in keys]


def _part(label: str, module: fx.GraphModule) -> Part:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    return Part(label, len(calls), Counter(where(node).module for node in calls))
