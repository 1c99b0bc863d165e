"""Naming a pass that raises or leaves an unsound graph, with the few ops on which it does so."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.graph import edit
from fxgraft.graph.source import where
from fxgraft.graph.values import value_of
from fxgraft.observer import Where
from fxgraft.rewrite import Pass, PassError, Rule, run_passes
from fxgraft.testing import repro
from fxgraft.testing.blame import shrink
from fxgraft.testing.blame.findings import Finding, Findings, Writer
from fxgraft.testing.blame.verify import flaws
from fxgraft.testing.calls.reach import is_users
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.watch.compile_trace import Step


def verify(step: Step, function: Pass, findings: Findings) -> bool:
    """Whether the step left a flaw."""
    for node, sentence in flaws(step.before.graph, step.after.graph):
        finding = Finding(step.name, step.culprit, where(node), sentence)
        findings.add(step.number, finding, lambda: _writer(function, step.before, None))
        return True
    return False


def raised(error: PassError, function: Pass, given: fx.GraphModule, findings: Findings) -> None:
    cause = error.__cause__ or error
    culprit = f"The {'rule' if isinstance(function, Rule) else 'pass'} {error.name}"
    finding = Finding(error.name, culprit, users_line(cause), f"it failed with {headline(cause)}")
    findings.add(findings.number(), finding, lambda: _writer(function, given, type(cause)))


def users_line(error: BaseException) -> Where:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    frames = [each for each in frames if not each.filename.startswith("<")]
    return Where("", frames[-1].filename, frames[-1].lineno or 0, frames[-1].line or "") if frames else Where()


def stand_ins(module: fx.GraphModule) -> list[Any]:
    """Real inputs for a graph that never ran."""

    def real(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return 1 if (hint := fakes.hint(value)) is None else hint
        shape = list(map(real, value.shape))
        return (torch.randn(shape) if value.is_floating_point() else torch.zeros(shape)).to(value.device, value.dtype)

    with seeded(0):
        return [real(value_of(node)) for node in module.graph.find_nodes(op="placeholder")]


def _writer(function: Pass, given: fx.GraphModule, error: type[BaseException] | None) -> Writer:
    def fails(nodes: Sequence[fx.Node]) -> bool:
        before = shrink.cut_out(nodes)[0]
        after = edit.working_copy(before.graph)
        try:
            run_passes({"tried": function}, after.graph)
        except PassError as again:
            return type(again.__cause__) is error
        return error is None and any(flaws(before.graph, after.graph))

    def write(title: str) -> str:
        module = shrink.cut_out(shrink.narrow(given.graph, fails))[0]
        return repro.for_broken_pass(title, function, module, stand_ins(module))

    return write
