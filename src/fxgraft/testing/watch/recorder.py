"""The observer through which a check watches the stages."""

from __future__ import annotations

import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import fx

from fxgraft._torch import fakes
from fxgraft.capture import isolation
from fxgraft.graph import edit
from fxgraft.graph.identity import identify
from fxgraft.graph.subgraphs import wiring
from fxgraft.observer import Block, Choice, MatchedSite, Observer, Piece, Refusal, Role, Run, Stage
from fxgraft.report.records import GraphRecord, SiteRecord
from fxgraft.rewrite import Pass, Rule
from fxgraft.rewrite.before_autograd import EarlySite
from fxgraft.testing.blame import broken
from fxgraft.testing.watch.compile_trace import Built, CompileTrace, PassRun, Rewrites
from fxgraft.testing.watch.inspector import Inspector
from fxgraft.testing.watch.shadow import EarlyShadow, Shadow


class Recorder(Observer):
    """The recorder keeps a `CompileTrace` for each graph, and shows `before_run` the inputs of every compiled run."""

    def __init__(self, passes: Mapping[str, Pass], inspector: Inspector, on_stage: Callable[[Stage], object]) -> None:
        self.passes, self.inspector, self.on_stage = passes, inspector, on_stage
        self.before_run: Callable[[Built, Sequence[Any]], object] | None = inspector.inspect
        self.traces: list[CompileTrace] = []
        self.seconds: dict[str, float] = defaultdict(float)
        self.runs: list[CompileTrace] = []
        """The trace of each inference or forward graph that has run, once for each run."""
        self.unfinished: Stage | None = None
        """The stage that is running, or that raised."""
        self.latest: fx.GraphModule | None = None
        """What the latest pass was given."""

    def captured(self, graph_module: fx.GraphModule) -> Observer:
        # A graph that was never built is one that Dynamo dropped, to capture its frame again.
        self.traces = [trace for trace in self.traces if trace.built]
        self.traces.append(CompileTrace(edit.working_copy(graph_module), isolation.recompile_reason()))
        return _Watcher(self, self.traces[-1])

    @property
    def built(self) -> list[Built]:
        return [built for trace in self.traces for built in trace.built]


class _Watcher(Observer):
    """A watcher follows one captured graph."""

    def __init__(self, recorder: Recorder, trace: CompileTrace) -> None:
        self._recorder, self._trace = recorder, trace
        self._wiring: list[Any] = []
        self._frozen = trace.captured
        self._distinct: dict[tuple[str, ...], tuple[fx.GraphModule, fx.GraphModule]] = {}
        self._shadow: Shadow | None = None
        self._rewrites = trace.rewrites
        self._compiled: set[fx.Node] = set()
        self._is_repeat = False
        """Whether a piece is being compiled again, for one of the backend's `sizes`."""

    @contextmanager
    def stage(self, name: Stage) -> Iterator[None]:
        self._recorder.on_stage(name)
        self._recorder.unfinished, start = name, time.perf_counter()
        try:
            yield
        finally:
            self._recorder.seconds[name] += time.perf_counter() - start
        self._recorder.unfinished = None

    def lowered(self, graph_module: fx.GraphModule, joint: bool) -> None:
        lowered = self._rewrites.last = self._freeze(graph_module.graph)
        self._record = self._passed = GraphRecord(self._trace.captured, lowered, lowered)

    def before_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        if name not in self._recorder.passes:
            return
        if post_grad:
            by_piece = {} if self._is_repeat else self._built.post_grad
            self._rewrites = by_piece.setdefault(self._place, Rewrites())
        frozen = self._recorder.latest = self._freeze(graph)
        if frozen is not self._rewrites.last:
            self._shadow = None
        self._graph = graph
        self._record.before.setdefault(name, frozen)

    def fired(self, name: str, site: MatchedSite) -> None:
        if self._is_repeat:
            return
        inspector = self._recorder.inspector
        if loss := getattr(self._recorder.passes[name], "tolerance", None):
            inspector.lossy.setdefault(name, inspector.tolerance.lossy(loss))
        modules = site.before(), site.after()
        modules = self._distinct.setdefault((name, *(identify(module).key for module in modules)), modules)
        self._trace.sites.append(SiteRecord(name, site.where, *modules))
        if isinstance(site, EarlySite):
            if not self._rewrites.shadows:
                self._rewrites.shadows.append(EarlyShadow(self._record, self._recorder.inspector.tolerance.note))
            early: Any = self._rewrites.shadows[0]
            early.probes[site] = self._recorder.inspector.early_probe(self._trace.sites[-1], site)
            return
        if self._shadow is None:
            self._shadow = Shadow(self._graph)
            self._rewrites.shadows.append(self._shadow)
        self._shadow.add(site.outputs[0].graph, site.inputs, self._recorder.inspector.probe(self._trace.sites[-1]))

    def after_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        before, after = self._frozen, self._freeze(graph)
        if name not in self._recorder.passes:
            self._passed.built_in |= {} if after is before else {name: after}
            return
        self._rewrites.last = after
        if self._is_repeat:
            return
        if after is not before or name not in self._record.after:
            self._record.after[name] = after
        if after is not before:
            function, findings = self._recorder.passes[name], self._recorder.inspector.findings
            step = PassRun(
                findings.number(), name, broken.culprit(name, function), before, after, needs_comparing=False
            )
            self._rewrites.steps.append(step)
            if not isinstance(function, Rule):
                self._shadow = None  # Its edits may give old nodes new meanings.
                if flaw := broken.unsound(name, function, before, after):
                    findings.add(flaw, step.number)
                step.needs_comparing = flaw is None

    def refused(self, refusal: Refusal) -> None:
        if not self._is_repeat:
            self._trace.refusals.append(refusal)

    def copied(self, name: str) -> None:
        self._trace.copies[name] += 1

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        passed = self._passed
        reason = None if role == "backward" else self._trace.recompile_reason
        passed = replace(passed, before=dict(passed.before), after=dict(passed.after), built_in=dict(passed.built_in))
        self._record = replace(passed, final=edit.working_copy(graph_module.graph), role=role, recompile_reason=reason)
        self._trace.built.append(Built(role, self._record, Rewrites() if role == "backward" else self._rewrites))

    def offloaded(self, blocks: Sequence[Block], role: Role) -> None:
        self._built.blocks = list(blocks)

    def shared(self, pieces: Sequence[Piece], role: Role) -> None:
        self._built.pieces = list(pieces)
        self._places = {piece.call: at for at, piece in enumerate(pieces)}

    def compiling(self, piece: Piece) -> None:
        self._place = self._places[piece.call]
        self._is_repeat = piece.call in self._compiled
        self._compiled.add(piece.call)

    def tuned(self, choice: Choice) -> None:
        self._trace.choices.append(choice)

    def compiled(self, run: Run, role: Role) -> Run:
        built = self._built

        def watched(inputs: list[Any]) -> Sequence[Any]:
            recorder = self._recorder  # This keeps `self` alive, to which the autotuner reports at the first call.
            recorder.runs += [self._trace] * (role != "backward")
            if recorder.before_run is not None:
                with fakes.real_tensors():  # A first run is under a mode of torch's, which can raise before we judge.
                    recorder.before_run(built, inputs)
            return run(inputs)

        return watched

    @property
    def _built(self) -> Built:
        return self._trace.built[-1]

    def _freeze(self, graph: fx.Graph) -> fx.GraphModule:
        now = wiring(graph)
        if len(now) != len(self._wiring) or not all(map(operator.is_, now, self._wiring)):
            self._wiring, self._frozen = now, edit.working_copy(graph)
        return self._frozen
