"""The places where a pass changed a graph, each of which can be checked like a rule's site."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft.graph import edit, effects
from fxgraft.graph.source import where
from fxgraft.graph.values import value_of
from fxgraft.observer import Where
from fxgraft.testing.blame.broken import definition
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.evaluate import ancestors, may_communicate, outputs_of
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values.tensors import copies
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.watch.shadow import Shadow

Wrong = tuple[Trial, Fault, Where]


@dataclass(frozen=True)
class _Edit:
    before: fx.GraphModule
    after: fx.GraphModule
    inputs: Sequence[fx.Node]
    where: Where


def wrong_edit(whole: Trial, tolerance: Tolerance, is_known_wrong: bool) -> Wrong | None:
    """Return the first edit that gives another result on the values that reach it.

    The rounding of a deep model can hide such an edit, but a pass may also make up for one further on. Float64 tells
    the two apart: an edit that is right in it has a bad kernel, and one that is made up for leaves the outputs alone.
    """
    graph = whole.before.graph
    if may_communicate(graph):
        return None
    first: list[Wrong] = []
    certain: list[Wrong] = []

    def probe_for(change: _Edit) -> Callable[..., None]:
        def probe(*inputs: Any) -> None:
            trial = Trial(change.before, change.after, inputs, whole.aliasing)
            if not certain and (fault := trial.fault(tolerance)):
                kept = certain if trial.agrees_in_float64(tolerance) else first
                if not kept:
                    kept.append((trial.on(copies(inputs)), fault, change.where))

        return probe

    assert isinstance(whole.after, fx.GraphModule)
    shadow = Shadow(graph)
    for change in _edits(graph, whole.after.graph):
        shadow.add(graph, change.inputs, probe_for(change))
    shadow.run(whole.inputs)
    if certain:
        return certain[0]
    return first[0] if first and (is_known_wrong or whole.agrees_in_float64(tolerance) is False) else None


def _edits(*graphs: fx.Graph) -> Iterator[_Edit]:
    """Yield the edits between two versions of a graph. Nodes that both have, by name, are an edit's edges."""
    old, new = map(_live, graphs)
    shared = {name for name, node in old.items() if name in new and _is_edge(node)}
    edge = {side[name] for name in shared for side in (old, new)}

    def between(ends: Sequence[Sequence[fx.Node]], inside: bool, has_results: bool = True) -> _Edit:
        cones = [ancestors([node for node in end if inside or node not in edge], edge) for end in ends]
        read = {node.name for cone, end in zip(cones, ends, strict=True) for node in _read_by(cone, end)}
        inputs = sorted(old[name] for name in read)
        before, after = (
            edit.extract(sorted(cone), [side[node.name] for node in inputs], end if has_results else [])
            for cone, side, end in zip(cones, (old, new), ends, strict=True)
        )
        gone = [node for node in sorted(cones[0]) if node.name not in new]
        return _Edit(before, after, inputs, where((gone or [*ends[1], *ends[0]])[-1]))

    for name, node in old.items():
        if name in shared and definition(node) != definition(new[name]):
            yield between([[node], [new[name]]], inside=True)
    for was, now in zip(*map(outputs_of, graphs), strict=False):
        if isinstance(was, fx.Node) and isinstance(now, fx.Node) and was.name != now.name:
            yield between([[was], [now]], inside=False)
    writes = [
        [side[name] for name in side if effects.written(side[name]) and name not in shared] for side in (old, new)
    ]
    if any(writes):
        yield between(writes, inside=True, has_results=False)


def _live(graph: fx.Graph) -> dict[str, fx.Node]:
    needed = ancestors(node for node in graph.nodes if node.op in ("placeholder", "output") or effects.has_effect(node))
    return {node.name: node for node in graph.nodes if node in needed and node.op != "output"}


def _is_edge(node: fx.Node) -> bool:
    return node.op != "get_attr" and not isinstance(value_of(node), (tuple, list))


def _read_by(cone: set[fx.Node], ends: Sequence[fx.Node]) -> set[fx.Node]:
    return {*ends, *(source for node in cone for source in node.all_input_nodes)} - cone
