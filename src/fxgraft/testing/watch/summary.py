"""From what the recorder kept to the facts of a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxgraft.backend import Backend
from fxgraft.graph.effects import is_view
from fxgraft.graph.source import module_paths, where
from fxgraft.graph.subgraphs import all_nodes
from fxgraft.report.records import Part
from fxgraft.report.report import Report
from fxgraft.rewrite.selection import names
from fxgraft.testing.watch.compile_trace import Built
from fxgraft.testing.watch.delegate_hook import as_given
from fxgraft.testing.watch.recorder import Recorder


def summarise(recorder: Recorder, backend: Backend) -> Report:
    traces, built = recorder.traces, recorder.built
    rules = backend.rules
    sites = [site for trace in traces for site in trace.sites]
    counts, copies = Counter(site.rule for site in sites), sum((trace.copies for trace in traces), Counter[str]())
    codes = _code_numbers(built, shared=not backend.post_grad_passes)
    pieces = [piece for graph in built for piece in graph.pieces]
    blocks = [as_given(block) for graph in built for block in graph.blocks]
    return Report(
        matches={name: counts[name] for name in rules},
        sites=sites,
        refusals=[refusal for trace in traces for refusal in trace.refusals],
        copies={name: copies[name] for name in (*rules, *copies)},
        graphs=[graph.record for graph in built],
        pieces=len(pieces),
        unique_pieces=len(set(codes)),
        blocks=blocks,
        piece_map=[_part(f"piece {code}", piece.graph) for code, piece in zip(codes, pieces, strict=True)],
        block_map=[replace(_part(block.name, block.graph), ops=block.ops) for block in blocks],
        kernels=list({choice.site: choice for trace in traces for choice in trace.choices}.values()),
        stage_seconds=dict(recorder.seconds),
        notes=list(_idle_globs(built, backend)),
    )


def _idle_globs(built: Sequence[Built], backend: Backend) -> Iterator[str]:
    """Yield a note for each glob that names no module, as a misspelt one does."""
    nodes = (node for graph in built for node in all_nodes(graph.record.lowered.graph))
    paths = {path for node in nodes for path in module_paths(node)}
    for name, rule in backend.rules.items() if built else ():
        for glob in (*(rule.selection.only or ()), *rule.selection.skip):
            if not any(names(glob, path) for path in paths):
                yield f"The glob {glob!r} of the rule {name} names no module whose call was compiled."


def nodes_after_last_pass(recorder: Recorder) -> list[fx.Node]:
    """Return the nodes of the forward graphs. The backward stays the pattern's, with what a rule removes."""
    return [node for built in recorder.built if built.role != "backward" for node in _last_nodes(built)]


def offloaded_nodes(recorder: Recorder) -> list[fx.Node]:
    blocks = [block for built in recorder.built if built.role != "backward" for block in built.blocks]
    return [node for block in blocks if block.delegate is not None for node in all_nodes(block.graph.graph)]


def _last_nodes(built: Built) -> list[fx.Node]:
    if built.blocks and not built.post_grad:
        # A block may hold an op's decomposition, and makes each view again that it reads.
        inside = [node for block in built.blocks for node in all_nodes(block.graph.graph) if not is_view(node)]
        return [*inside, *filter(is_view, built.record.final.graph.nodes)]
    if not built.post_grad:
        return all_nodes(built.record.final.graph)
    seen = {at: rewrites.last for at, rewrites in built.post_grad.items()}
    pieces = [seen.get(at) or piece.graph for at, piece in enumerate(built.pieces)]
    blocks = [block.graph for block in built.blocks if block.delegate is not None]
    return [
        *built.pieces[0].call.graph.nodes,
        *(node for module in pieces + blocks for node in all_nodes(module.graph)),
    ]


def _code_numbers(built: Sequence[Built], shared: bool) -> list[int]:
    """Return for each piece the number of the code that runs it. Code is shared within a graph."""
    numbers: dict[Any, int] = {}
    keys = [(at, piece.key if shared else i) for at, graph in enumerate(built) for i, piece in enumerate(graph.pieces)]
    return [numbers.setdefault(key, len(numbers) + 1) for key in keys]


def _part(label: str, module: fx.GraphModule) -> Part:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    return Part(label, len(calls), Counter(where(node).module for node in calls))
