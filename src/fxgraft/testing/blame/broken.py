"""Naming a pass that raises or leaves an unsound graph, with the few ops on which it does so."""

from __future__ import annotations

import traceback
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.operators import HigherOrderOperator
from fxgraft.cache.source_files import is_installed
from fxgraft.errors import headline
from fxgraft.graph import edit, op_name
from fxgraft.graph.source import where
from fxgraft.graph.values import describe, mode_of, sizes, value_of
from fxgraft.observer import Where
from fxgraft.rewrite import Pass, PassError, Rule, run_passes
from fxgraft.testing import repro
from fxgraft.testing.blame import shrink
from fxgraft.testing.blame.findings import Finding
from fxgraft.testing.trials.evaluate import call, outputs_of
from fxgraft.testing.values.randomness import seeded


def culprit(name: str, function: Pass) -> str:
    return f"The {'rule' if isinstance(function, Rule) else 'pass'} {name}"


def unsound(name: str, function: Pass, before: fx.GraphModule, after: fx.GraphModule) -> Finding | None:
    """Return the first flaw that a run of a pass left in the graph."""
    for node, sentence in flaws(before.graph, after.graph):
        return Finding(name, culprit(name, function), where(node), sentence, partial(_script, function, before, None))
    return None


def raised(error: PassError, function: Pass, given: fx.GraphModule) -> Finding:
    """Return the finding for a pass that raised on the graph `given`."""
    cause = error.__cause__ or error
    reason, script = f"it failed with {headline(cause)}", partial(_script, function, given, type(cause))
    return Finding(error.name, culprit(error.name, function), users_line(cause), reason, script)


def _script(function: Pass, given: fx.GraphModule, error: type[BaseException] | None, title: str) -> str:
    def fails(nodes: Sequence[fx.Node]) -> bool:
        before = shrink.cut_out(nodes)[0]
        after = edit.working_copy(before.graph)
        try:
            run_passes({"tried": function}, after.graph)
        except PassError as again:
            return type(again.__cause__) is error
        return error is None and any(flaws(before.graph, after.graph))

    module = shrink.cut_out(shrink.narrow(given.graph, fails))[0]
    return repro.for_broken_pass(title, function, module, stand_ins(module))


def users_line(error: BaseException) -> Where:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_installed(frame.filename)]
    frames = [frame for frame in frames if not frame.filename.startswith("<")]
    return Where("", frames[-1].filename, frames[-1].lineno or 0, frames[-1].line or "") if frames else Where()


def stand_ins(module: fx.GraphModule) -> list[Any]:
    """Return real inputs for a graph that never ran."""

    def real(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return 1 if (hint := fakes.hint(value)) is None else hint
        shape = list(map(real, value.shape))
        return (torch.randn(shape) if value.is_floating_point() else torch.zeros(shape)).to(value.device, value.dtype)

    with seeded(0):
        return [real(value_of(node)) for node in module.graph.find_nodes(op="placeholder")]


def flaws(before: fx.Graph, after: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    """Yield each flaw with the node that shows it. Only the nodes that the pass touched are worked out again."""
    if len(ends := after.find_nodes(op="output")) != 1:
        yield next(iter(before.nodes)), f"it leaves the graph with {len(ends)} output nodes"
        return
    old = {node.name: definition(node) for node in before.nodes}
    values = {node.name: value_of(node) for node in before.nodes}
    revalued = {node for node in after.nodes if values.get(node.name) is not value_of(node)}
    mode = mode_of(after)
    for node in after.nodes:
        touched = node in revalued or old.get(node.name) != definition(node) or revalued & {*node.all_input_nodes}
        if touched and node.op in ("call_function", "call_method") and (flaw := _stale(node, mode)):
            yield node, flaw
    yield from _changed_ends(before, after)


def definition(node: fx.Node) -> Any:
    """Return a value that is equal for a node and its frozen copy, until either is edited."""
    return node.op, node.target, repr(fx.node.map_arg((node.args, node.kwargs), lambda source: f"%{source.name}"))


def _stale(node: fx.Node, mode: fakes.FakeTensorMode) -> str | None:
    sources = [value_of(source) for source in (node, *node.all_input_nodes)]
    unknown = any(source is None for source in sources) or fakes.depends_on_data(sources)
    if unknown or isinstance(node.target, HigherOrderOperator) or node.is_impure():
        return None
    try:
        with fakes.running_fake(mode), fakes.guards_ignored(mode):
            value = call(node, *fx.node.map_arg((node.args, node.kwargs), value_of))
    except Exception as error:
        return f"it leaves a call of {op_name(node)} that cannot run: {headline(error)}"
    for real, noted in zip(fakes.tree_leaves(value), fakes.tree_leaves(value_of(node)), strict=False):
        if isinstance(real, torch.Tensor) and noted is not None and _outline(real) != _outline(noted):
            return f"it leaves a stale shape: {op_name(node)} gives {describe(real)}, but is noted as {describe(noted)}"
    return None


def _changed_ends(before: fx.Graph, after: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    inputs, outputs = (
        [graph.find_nodes(op="placeholder") for graph in (before, after)],
        map(outputs_of, (before, after)),
    )
    for kind, (old, new) in (("input", inputs), ("output", outputs)):
        if len(old) != len(new):
            yield after.output_node(), f"it leaves the graph with {len(new)} {kind}s, not {len(old)}"
        for at, (was, now) in enumerate(zip(old, new, strict=False)):
            if value_of(now) is not None and _outline(value_of(was)) != _outline(value_of(now)):
                node = now if isinstance(now, fx.Node) else after.output_node()
                yield node, f"it turns {kind} {at} from {describe(value_of(was))} into {describe(value_of(now))}"


def _outline(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return None
    return value.dtype, value.device, tuple(map(str, sizes(value.shape)))
