"""Checking each site and each hand-written pass on the real values of a call, just before the call runs."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from fxgraft._torch.operators import OpOverload
from fxgraft.graph import called_op, edit, effects
from fxgraft.graph.meta import ORIGIN
from fxgraft.graph.source import where
from fxgraft.graph.subgraphs import all_nodes
from fxgraft.observer import Where
from fxgraft.ops import Op, lookup
from fxgraft.report.records import SiteRecord
from fxgraft.rewrite.before_autograd import EarlySite
from fxgraft.testing import repro
from fxgraft.testing.blame.findings import Finding, Findings
from fxgraft.testing.op_check import stress_kernels
from fxgraft.testing.trials.audit import Fault, stress
from fxgraft.testing.trials.choices import agrees_given_choices
from fxgraft.testing.trials.evaluate import Auditor, evaluate, may_communicate, safe_to_write, with_tangents
from fxgraft.testing.trials.gradients import gradient_trial, in_backward
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values.float64 import if_possible
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.values.tensors import copies
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.watch.compile_trace import Built, PassRun, Rewrites
from fxgraft.testing.watch.edits import wrong_edit


class Inspector:
    def __init__(self, tolerance: Tolerance, tune: bool, grad: bool) -> None:
        self._grad = grad
        self.tolerance, self.findings = tolerance, Findings()
        self._rivals = functools.cache(lambda module: list(_rivals(module)) if tune else [])
        self._stressed: set[fx.GraphModule | Op] = set()
        self._gradients_before: dict[fx.GraphModule, fx.GraphModule] = {}
        self.seconds = 0.0
        self.only_rounds_otherwise: list[str] = []
        """The stages whose results differ, though they agree in float64 or given the same discrete choices."""
        self.lossy: dict[str, Tolerance] = {}
        """The tolerance of each lossy rule that has a site."""

    def probe(self, site: SiteRecord) -> Callable[..., None]:
        """Return a function that checks the site, given its inputs."""
        number, tolerance = self.findings.number(), self.lossy.get(site.rule, self.tolerance)

        def probe(*inputs: Any) -> None:
            for kernel, after in [(None, site.after), *self._rivals(site.after)]:
                trial = Trial(site.before, after, inputs)
                if fault := trial.fault(tolerance):
                    sentence = fault.sentence
                    script = partial(repro.for_trial, trial.on(copies(inputs)), fault, replace(tolerance, losses=[]))
                elif fault := self._stress_site(site.before, after, inputs):
                    sentence, script = f"it {fault.sentence}", partial(repro.for_values, fault, self.tolerance)
                else:
                    continue
                reason = _with_kernel(kernel) + sentence
                self.findings.add(Finding(site.rule, f"The rule {site.rule}", site.where, reason, script), number)
                return

        return probe

    def early_probe(self, site: SiteRecord, early: EarlySite) -> Callable[..., None]:
        """Return a `probe` that goes on to check the replacement's own backward, if gradients are to be compared."""
        forward, number = self.probe(site), self.findings.number()

        def probe(*inputs: Any) -> None:
            forward(*inputs)
            if not self._grad or may_communicate(site.after.graph):
                return
            if early.gradients_after not in self._gradients_before:
                self._gradients_before[early.gradients_after] = early.gradients_before()
            before = self._gradients_before[early.gradients_after]
            for kernel, after in [(None, early.gradients_after), *self._rivals(early.gradients_after)]:
                trial = gradient_trial(before, after, inputs)
                if trial is None or not (fault := trial.fault(self.tolerance)):
                    continue
                reason = _with_kernel(kernel) + in_backward(fault, trial, site.after, early.needed)
                script = self.script(trial.on(copies(trial.inputs)), fault)
                self.findings.add(Finding(site.rule, f"The rule {site.rule}", site.where, reason, script), number)
                return

        return probe

    def _stress_site(self, before: fx.GraphModule, after: fx.GraphModule, inputs: Sequence[Any]) -> Fault | None:
        """Stress a replacement that brings in a custom op, at the first of its equal sites."""
        if after in self._stressed or not _custom_calls(after) - _custom_calls(before):
            return None
        self._stressed.add(after)
        if may_communicate(after.graph) or any(map(effects.is_random, all_nodes(before.graph))):
            return None
        results = Trial(before, after, inputs).results
        return stress(partial(results, after), partial(results, before), inputs, self.tolerance)

    def _stress_own_ops(self, graph: fx.Graph, inputs: Sequence[Any]) -> None:
        """Stress the kernels of each op that the model itself calls. Eager runs them too, and so hides their faults."""
        calls = [node for node in graph.nodes if ORIGIN not in node.meta and not effects.is_random(node)]
        ops = {node: op for node in calls if isinstance(node.target, OpOverload) and (op := lookup(node.target))}
        pending = {op for op in ops.values() if op.kernels and op not in self._stressed}
        if not pending or may_communicate(graph):
            return

        def caller(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            if (op := ops.get(node)) is not None and op not in self._stressed:
                self._stressed.add(op)
                for who, fault in stress_kernels(op, op.schema.values(args, kwargs), self.tolerance):
                    reason, script = f"{who} {fault.sentence}", partial(repro.for_values, fault, self.tolerance)
                    self.findings.add(Finding(op.name, f"The op {op.name}", where(node), reason, script))
            return Auditor()(node, args, kwargs)

        with if_possible(), seeded(0):  # What raises here does so in the call too.
            evaluate(graph, safe_to_write(graph, inputs), caller=caller)

    def inspect(self, built: Built, inputs: Sequence[Any]) -> None:
        start = time.perf_counter()
        self._rewrites(built.rewrites, inputs)
        self._stress_own_ops(built.record.final.graph, inputs)
        if any(rewrites.steps for rewrites in built.post_grad.values()):
            visit_pieces(built, inputs, lambda at, args: self._rewrites(built.post_grad.get(at, Rewrites()), args))
        self.seconds += time.perf_counter() - start

    def step(self, step: PassRun, inputs: Sequence[Any], aliasing: bool = False) -> None:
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
        finding = Finding(step.name, step.culprit, place, fault.sentence, self.script(trial, fault))
        self.findings.add(finding, step.number)

    def _is_rounding(self, step: PassRun, whole: Trial, fault: Fault) -> bool:
        """Return whether rounding explains a fault. Float64 runs no kernels, so it serves only if none is added."""
        if fault.measure is None or may_communicate(step.before.graph):
            return False
        if not _custom_calls(step.after) - _custom_calls(step.before) and whole.agrees_in_float64(self.tolerance):
            return True
        return agrees_given_choices(whole, fault, self.tolerance)

    def script(self, trial: Trial, fault: Fault, compiler: Any = None) -> Callable[[str], str]:
        """Return the function that makes the script for a trial's fault. It keeps the trial's inputs."""
        return partial(repro.for_trial, trial, fault, self.tolerance, compiler=compiler)

    def _rewrites(self, rewrites: Rewrites, inputs: Sequence[Any]) -> None:
        for shadow in rewrites.shadows:
            shadow.run(inputs)
        for step in rewrites.steps:
            if step.needs_comparing:
                self.step(step, inputs)


def visit_pieces(built: Built, inputs: Sequence[Any], visit: Callable[[int, Sequence[Any]], None]) -> None:
    """Run the compiled graph once more, and show `visit` the number and the inputs of each piece."""
    places = {piece.call: at for at, piece in enumerate(built.pieces)}

    def caller(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in places:
            visit(places[node], args)
        return Auditor()(node, args, kwargs)

    if places:
        with seeded(0):
            evaluate(built.pieces[0].call.graph, safe_to_write(built.record.final.graph, inputs), caller=caller)


def _with_kernel(kernel: str | None) -> str:
    return f"with the kernel {kernel}, which tuning may pick, " if kernel else ""


def _custom_calls(module: fx.GraphModule) -> Counter[Any]:
    return Counter(called_op(node) for node in all_nodes(module.graph) if effects.is_custom(node))


def _rivals(module: fx.GraphModule) -> Iterator[tuple[str, fx.GraphModule]]:
    """Yield the name of each op's earlier kernels, each with a copy of the graph that runs it where it applies."""
    called = dict.fromkeys(called_op(node) for node in module.graph.nodes if node.op == "call_function")
    for op in filter(None, (lookup(target) for target in called if isinstance(target, OpOverload))):
        for kernel in op.kernels[:-1]:
            rival = edit.working_copy(module.graph)
            for node in rival.graph.nodes:
                if node.target is op.overload:
                    node.target = op.pinned(kernel)
                elif node.op == "call_function" and called_op(node) is op.overload:
                    node.update_arg(0, op.pinned(kernel))
            yield kernel.name, rival
