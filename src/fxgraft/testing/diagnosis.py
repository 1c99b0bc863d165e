"""Finding the stage that went wrong when no site or pass did, in a second run of the compiled calls."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import fx

from fxgraft.backend import Backend
from fxgraft.capture import isolation
from fxgraft.compilers.protocol import Settings
from fxgraft.graph import edit
from fxgraft.graph.source import where
from fxgraft.observer import Code, Observer, Where
from fxgraft.testing import repro
from fxgraft.testing.blame import shrink
from fxgraft.testing.blame.broken import stand_ins
from fxgraft.testing.blame.findings import Finding
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.choices import Build, agrees_given_choices
from fxgraft.testing.trials.evaluate import Auditor
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values.float64 import if_possible
from fxgraft.testing.values.tensors import copies
from fxgraft.testing.watch.compile_trace import Built, Rewrites
from fxgraft.testing.watch.delegate_hook import DelegateHook, as_given
from fxgraft.testing.watch.inspector import Inspector, visit_pieces
from fxgraft.testing.watch.shadow import captured_inputs


class Diagnosis:
    """A diagnosis is shown the inputs of each run of a compiled graph, and tries the stages until one is wrong."""

    def __init__(self, inspector: Inspector, backend: Backend, hook: DelegateHook) -> None:
        self._inspector, self._backend, self._hook = inspector, backend, hook
        self._findings, self._tolerance = inspector.findings, inspector.tolerance

    def __call__(self, built: Built, inputs: Sequence[Any]) -> None:
        self._hook.listener = None
        with if_possible():  # What raises is found where it is run alone.
            self._steps(built.rewrites, inputs)
        for stage in (self._custom_ops, self._mutations, self._pieces, self._capture):
            if not self._findings:
                with if_possible():
                    stage(built, inputs)
        blocks = itertools.cycle([as_given(block) for block in built.blocks if block.delegate is not None])
        self._hook.listener = lambda code, args: self._block(next(blocks), code, args)

    def script_for_crash(self, title: str, built: Built) -> str:
        """Return a script for a compiler that raised on one of the pieces."""

        def build(module: fx.GraphModule, inputs: Sequence[Any]) -> Code:
            return lambda *args: self._compile(edit.working_copy(module), args)(*args)

        for module in {piece.key: piece.graph for piece in built.pieces}.values():
            trial = Trial(module, build(module, ()), stand_ins(module))
            if fault := trial.fault(self._tolerance):
                trial, fault = self._shrunk(trial, fault, build)
                return repro.for_trial(trial, fault, self._tolerance, title, self._backend.compiler)
        return ""

    def _steps(self, rewrites: Rewrites, inputs: Sequence[Any]) -> None:
        for step in rewrites.steps:
            if not self._findings and step.name not in self._inspector.lossy:
                self._inspector.step(step, inputs, aliasing=True)

    def _custom_ops(self, built: Built, inputs: Sequence[Any]) -> None:
        """Audit the model's own ops, which lowering takes at their word."""
        auditor = Auditor()
        for module, args in (
            (built.record.final, inputs),
            (built.record.captured, captured_inputs(built.record, inputs)),
        ):
            if args is not None and auditor.fault is None:
                trial = Trial(module, module, args)
                trial.run(module, auditor)
        if (fault := auditor.fault) and fault.breach:
            place, script = where(fault.breach.node), self._inspector.script(trial, fault)
            self._findings.add(Finding("lowering", "The lowered graph", place, fault.sentence, script))

    def _mutations(self, built: Built, inputs: Sequence[Any]) -> None:
        if built.role == "inference" and built.rewrites.last is not None:
            trial = Trial(built.rewrites.last, built.record.final, inputs)
            if fault := trial.fault(self._tolerance):
                reason = f"after the last pass, {fault.sentence}"
                script = self._inspector.script(trial.on(copies(inputs)), fault)
                self._findings.add(Finding("lowering", "Lowering", Where(), reason, script))

    def _pieces(self, built: Built, inputs: Sequence[Any]) -> None:
        def visit(at: int, args: Sequence[Any]) -> None:
            piece, post_grad = built.pieces[at], built.post_grad.get(at, Rewrites())
            self._steps(post_grad, args)
            trial = Trial(piece.graph, piece.call.target, args)  # type: ignore[arg-type]
            self._try("compiler", "The compiler", trial, self._compile, self._backend.compiler)

        visit_pieces(built, inputs, visit)

    def _block(self, block: Any, code: Code, args: Sequence[Any]) -> None:
        def build(module: fx.GraphModule, inputs: Sequence[Any]) -> Code:
            return block.delegate.compile(fx.GraphModule(module, module.graph), copies(inputs))

        self._try("delegate", f"The delegate {block.name}", Trial(block.graph, code, args), build)

    def _capture(self, built: Built, inputs: Sequence[Any]) -> None:
        """Hold the captured graph against its own lowering, with no pass and no compiler."""
        captured = built.record.captured
        if (args := captured_inputs(built.record, inputs)) is not None:
            self._try("lowering", "Lowering", Trial(captured, self._lower(captured, args), args), self._lower)

    def _try(self, name: str, culprit: str, trial: Trial, build: Build, compiler: Any = None) -> None:
        if self._findings or not (fault := trial.fault(self._tolerance)):
            return
        if agrees_given_choices(trial, fault, self._tolerance, build):
            self._inspector.only_rounds_otherwise.append(culprit[0].lower() + culprit[1:])
            return
        trial, fault = self._shrunk(trial.on(copies(trial.inputs)), fault, build)
        calls = [node for node in trial.before.graph.nodes if node.op.startswith("call_")]
        script = self._inspector.script(trial, fault, compiler)
        self._findings.add(Finding(name, culprit, where(calls[-1]) if calls else Where(), fault.sentence, script))

    def _shrunk(self, whole: Trial, fault: Fault, build: Build) -> tuple[Trial, Fault]:
        smallest = whole, fault

        def fails(nodes: Sequence[fx.Node]) -> bool:
            nonlocal smallest
            module, sources = shrink.cut_out(nodes)
            try:
                inputs = shrink.values_of(sources, whole.before.graph, whole.inputs)
                trial = Trial(module, build(edit.working_copy(module), inputs), inputs)
            except Exception:
                return False
            if (own := trial.fault(self._tolerance)) is None or own.kind != fault.kind:
                return False
            smallest = trial, own
            return True

        shrink.narrow(whole.before.graph, fails)
        return smallest

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Code:
        if not self._backend.piece_compiler.is_built_in:
            return self._backend.piece_compiler.compile(module, Settings(Observer(), None, {}, {}, cache=False))
        return self._through(module, post_grad_passes={})

    def _lower(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Code:
        return self._through(module, compiler="eager", tune=False, post_grad_passes={})

    def _through(self, module: fx.GraphModule, **changes: Any) -> Code:
        backend = self._backend.replace(passes={}, offload=None, cache=False, observer=Observer(), **changes)
        forward = fx.GraphModule(module, edit.working_copy(module).graph).forward

        def run(*inputs: Any) -> Sequence[Any]:
            with isolation.compiled_apart(forward, backend, dynamic=False) as compiled:
                return compiled(*inputs)

        return run
