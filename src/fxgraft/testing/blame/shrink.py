"""Cutting a failing graph down to the few ops that still fail."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from fxgraft.graph import edit, effects
from fxgraft.graph.values import value_of
from fxgraft.testing.blame.verify import definition
from fxgraft.testing.trials.audit import Auditor
from fxgraft.testing.trials.evaluate import ancestors, evaluate, outputs_of, safe_to_write
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values.randomness import seeded

_SECONDS = 60
"""Each try may be a compile, so the search ends with what it has by then."""


def narrow(graph: fx.Graph, fails: Callable[[Sequence[fx.Node]], bool]) -> list[fx.Node]:
    """A short run of the graph's calls for which `fails` holds, as it does for all of them. Found by bisection."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    deadline = time.monotonic() + _SECONDS

    def still_fails(run: Sequence[fx.Node]) -> bool:
        return any(node.op != "get_attr" for node in run) and fails(_whole_tuples(run))

    for keep in (lambda run, count: run[:count], lambda run, count: run[-count:]):
        passing, failing = 0, len(nodes)
        while failing - passing > 1 and time.monotonic() < deadline:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if still_fails(keep(nodes, middle)) else (middle, failing)
        nodes = keep(nodes, failing)
    cone = sorted(ancestors(nodes[-1:]) & {*nodes})
    return _whole_tuples(cone if len(cone) < len(nodes) and still_fails(cone) else nodes)


def _whole_tuples(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Only tensors and numbers may cross a cut."""
    found = list(nodes)
    for node in found:
        more = [each for each in node.all_input_nodes if _is_tuple(each) or each.op == "get_attr"]
        more += list(node.users) if _is_tuple(node) else []
        found.extend(each for each in more if each not in found and each.op not in ("placeholder", "output"))
    return sorted(found)


def _is_tuple(node: fx.Node) -> bool:
    return isinstance(value_of(node), (tuple, list))


def cut_out(nodes: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The nodes as a module, and the nodes that feed it."""
    inside = set(nodes)
    inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users) and node.op != "get_attr"]
    return edit.extract(nodes, inputs, outputs), inputs


def values_of(nodes: Sequence[fx.Node], graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    with seeded(0):
        return evaluate(graph, safe_to_write(graph, inputs), nodes, Auditor())


def edits(trial: Trial) -> Iterator[tuple[Trial, fx.Node]]:
    """A trial for each place where two versions of one graph differ, with the node that was there."""
    assert isinstance(trial.after, fx.GraphModule)
    graphs = trial.before.graph, trial.after.graph
    old, new = map(_live, graphs)
    shared = [name for name in old if name in new and not _is_tuple(old[name]) and old[name].op != "get_attr"]
    edge = {side[name] for name in shared for side in (old, new)}
    changed = [name for name in shared if definition(old[name]) != definition(new[name])]
    places = [([old[name]], [new[name]], True) for name in changed]
    for was, now in zip(*map(outputs_of, graphs), strict=False):
        if isinstance(was, fx.Node) and isinstance(now, fx.Node) and was.name != now.name:
            places.append(([was], [now], False))
    writes = [
        [node for name, node in side.items() if effects.written(node) and name not in shared] for side in (old, new)
    ]
    if any(writes):
        places.append((writes[0], writes[1], True))
    for old_end, new_end, inside in places:
        ends = old_end, new_end
        cones = [ancestors([each for each in end if inside or each not in edge], edge) for end in ends]
        read = {each.name for cone, end in zip(cones, ends, strict=True) for each in _read_by(cone, end)}
        names = [name for name in old if name in read]
        before, after = (
            edit.extract(sorted(cone), [side[name] for name in names], [] if old_end is writes[0] else end)
            for cone, side, end in zip(cones, (old, new), ends, strict=True)
        )
        inputs = values_of([old[name] for name in names], graphs[0], trial.inputs)
        gone = [node for node in sorted(cones[0]) if node.name not in new]
        yield Trial(before, after, inputs, trial.aliasing), (gone or [*ends[1], *ends[0]])[-1]


def _live(graph: fx.Graph) -> dict[str, fx.Node]:
    needed = ancestors(node for node in graph.nodes if node.op in ("placeholder", "output") or effects.has_effect(node))
    return {node.name: node for node in graph.nodes if node in needed and node.op != "output"}


def _read_by(cone: set[fx.Node], ends: Sequence[fx.Node]) -> list[fx.Node]:
    return [each for each in (*ends, *(e for node in cone for e in node.all_input_nodes)) if each not in cone]
