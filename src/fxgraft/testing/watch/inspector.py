"""Checking each site and each hand-written pass on the real values of a call, just before the call runs."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxgraft.graph import called_op, effects
from fxgraft.graph.source import Where
from fxgraft.testing import repro
from fxgraft.testing.blame.findings import Finding, Findings, Writer
from fxgraft.testing.records import SiteRecord
from fxgraft.testing.trials.audit import Auditor
from fxgraft.testing.trials.evaluate import evaluate, may_communicate, safe_to_write, with_tangents
from fxgraft.testing.trials.frozen import all_nodes
from fxgraft.testing.trials.rivals import rivals
from fxgraft.testing.trials.trial import Fault, Trial
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.values.tensors import copies
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.watch.edits import wrong_edit
from fxgraft.testing.watch.journey import Built, Rewrites, Step


class Inspector:
    def __init__(self, tolerance: Tolerance, tune: bool) -> None:
        self.tolerance, self.findings = tolerance, Findings()
        self._rivals = functools.cache(lambda module: list(rivals(module)) if tune else [])
        self.seconds = 0.0
        self.only_rounds_otherwise: list[str] = []
        """The passes whose graph gives other results, though it is right at each edit and as a whole in float64."""

    def probe(self, site: SiteRecord) -> Callable[..., None]:
        """A function that checks the site, given its inputs."""
        number = self.findings.number()

        def probe(*inputs: Any) -> None:
            for kernel, after in [(None, site.after), *self._rivals(site.after)]:
                trial = Trial(site.before, after, inputs)
                if fault := trial.fault(self.tolerance):
                    reason = (f"with the kernel {kernel}, which tuning may pick, " if kernel else "") + fault.sentence
                    finding = Finding(site.rule, f"The rule {site.rule}", site.where, reason)
                    self.findings.add(number, finding, functools.partial(self._writer_on_copies, trial, fault))
                    return

        return probe

    def inspect(self, built: Built, inputs: Sequence[Any]) -> None:
        start = time.perf_counter()
        self._rewrites(built.rewrites, inputs)
        if any(each.steps for each in built.post_grad.values()):
            each_piece(built, inputs, lambda at, args: self._rewrites(built.post_grad.get(at, Rewrites()), args))
        self.seconds += time.perf_counter() - start

    def step(self, step: Step, inputs: Sequence[Any], aliasing: bool = False) -> None:
        """Compare the graph before and after one run of a pass, as a whole and edit by edit."""
        if (given := with_tangents(step.before.graph, inputs)) is None:
            return
        whole = Trial(step.before, step.after, given, aliasing)
        fault = whole.fault(self.tolerance)
        if fault is None and aliasing:  # Its sites or edits were checked in the first run.
            return
        if wrong := wrong_edit(whole, self.tolerance, is_known_wrong=fault is not None):
            trial, fault, place = wrong
        elif fault is not None and self._is_rounding(step, whole, fault):
            self.only_rounds_otherwise.append(step.name)
            return
        elif fault is not None:
            trial, place = whole.on(safe_to_write(step.before.graph, given)), Where()
        else:
            return
        finding = Finding(step.name, step.culprit, place, fault.sentence)
        self.findings.add(step.number, finding, functools.partial(self.writer, trial, fault))

    def _is_rounding(self, step: Step, whole: Trial, fault: Fault) -> bool:
        """A float64 run has references in the place of kernels, so it speaks only for a step that adds none."""
        if (
            fault.measure is None
            or _custom_calls(step.after) - _custom_calls(step.before)
            or may_communicate(step.before.graph)
        ):
            return False
        return whole.agrees_in_float64(self.tolerance) is True

    def writer(self, trial: Trial, fault: Fault) -> Writer:
        if may_communicate(trial.before.graph):
            return lambda title: repro.in_words(title, "It takes several processes to run.")
        return lambda title: repro.for_trial(title, trial, fault, self.tolerance)

    def _writer_on_copies(self, trial: Trial, fault: Fault) -> Writer:
        return self.writer(trial.on(copies(trial.inputs)), fault)

    def _rewrites(self, rewrites: Rewrites, inputs: Sequence[Any]) -> None:
        for shadow in rewrites.shadows:
            shadow.run(inputs)
        for step in rewrites.steps:
            if not step.is_rule and not step.is_flawed:
                self.step(step, inputs)


def each_piece(built: Built, inputs: Sequence[Any], visit: Callable[[int, Sequence[Any]], None]) -> None:
    """Run the compiled graph once more, and show `visit` the number and the inputs of each piece."""
    places = {piece.call: at for at, piece in enumerate(built.pieces)}

    def caller(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in places:
            visit(places[node], args)
        return Auditor()(node, args, kwargs)

    if places:
        with seeded(0):
            evaluate(built.pieces[0].call.graph, safe_to_write(built.record.final.graph, inputs), caller=caller)


def _custom_calls(module: fx.GraphModule) -> Counter[Any]:
    return Counter(called_op(node) for node in all_nodes(module.graph) if effects.is_custom(node))
