"""The observer that keeps what each stage did."""

from __future__ import annotations

import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import fx

from fxgraft._torch import aot, isolation
from fxgraft.observer import Observer, Role, Stage
from fxgraft.rewrite import Refusal, Site
from fxgraft.runtime.tune import Choice
from fxgraft.share import Piece
from fxgraft.testing.frozen import freeze, wiring
from fxgraft.testing.records import GraphRecord, SiteRecord

if TYPE_CHECKING:
    from fxgraft.offload import Block


@dataclass
class Step:
    """One run of a pass that changed the graph."""

    name: str
    before: fx.GraphModule
    after: fx.GraphModule
    piece: int | None
    """For a post-grad pass, which of the pieces it saw."""


@dataclass
class Built:
    """The later stages of an inference, forward or backward graph."""

    role: Role
    record: GraphRecord
    blocks: Sequence[Block] = ()
    pieces: Sequence[Piece] = ()
    outer_nodes: Sequence[fx.Node] = ()
    post_grad: dict[int, fx.GraphModule] = field(default_factory=dict)
    """By piece, Inductor's graph after the last post-grad pass."""
    steps: list[Step] = field(default_factory=list)
    """The post-grad ones."""
    compiles: int = 0
    is_compiled: bool = False


class Recorder(Observer):
    """Hands each captured graph to a `Journey` of its own. `progress` hears the name of each stage."""

    def __init__(self, progress: Callable[[str], object]) -> None:
        self.journeys: list[Journey] = []
        self.seconds: dict[str, float] = defaultdict(float)
        self.progress = progress
        self.runs = 0
        self.stage_now: Stage | None = None

    def captured(self, graph_module: fx.GraphModule) -> Observer:
        # A graph that was never built is one that Dynamo dropped, to capture its frame again.
        self.journeys = [each for each in self.journeys if each.built]
        self.journeys.append(Journey(self, graph_module))
        return self.journeys[-1]

    @property
    def built(self) -> list[Built]:
        return [each for journey in self.journeys for each in journey.built]


class Journey(Observer):
    """One captured graph on its way through the stages."""

    def __init__(self, recorder: Recorder, captured: fx.GraphModule) -> None:
        self._recorder = recorder
        self._captured, self._reason = aot.working_copy(captured), isolation.recompile_reason()
        self._wiring: list[Any] = []
        self._frozen = self._captured
        self._before: dict[str, fx.GraphModule] = {}
        self._after: dict[str, fx.GraphModule] = {}
        self._distinct: dict[Any, tuple[fx.GraphModule, fx.GraphModule]] = {}
        self.steps: list[Step] = []
        self.built: list[Built] = []
        self.sites: list[SiteRecord] = []
        self.refusals: list[Refusal] = []
        self.choices: list[Choice] = []
        self.copies: Counter[str] = Counter()

    @contextmanager
    def stage(self, name: Stage) -> Iterator[None]:
        self._recorder.progress(name)
        self._recorder.stage_now, start = name, time.perf_counter()
        try:
            yield
        finally:
            self._recorder.seconds[name] += time.perf_counter() - start
        self._recorder.stage_now = None
        if name == "compile":
            self.built[-1].compiles += 1

    def lowered(self, graph_module: fx.GraphModule, joint: bool) -> None:
        self._lowered = self._freeze(graph_module.graph)

    def before_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        before = self.built[-1].record.before if post_grad else self._before
        before.setdefault(name, self._freeze(graph))

    def fired(self, name: str, site: Site) -> None:
        key = name, site.replacement, tuple(node.target for node in site.nodes)
        if key not in self._distinct:
            self._distinct[key] = site.before(), site.after()
        self.sites.append(SiteRecord(name, site.where, *self._distinct[key]))

    def after_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        before, after = self._frozen, self._freeze(graph)
        steps, record = (self.built[-1].steps, self.built[-1].record.after) if post_grad else (self.steps, self._after)
        if after is not before:
            steps.append(Step(name, before, after, self.built[-1].compiles if post_grad else None))
        if after is not before or name not in record:
            record[name] = after
        if post_grad:
            self.built[-1].post_grad[self.built[-1].compiles] = after

    def refused(self, refusal: Refusal) -> None:
        self.refusals.append(refusal)

    def copied(self, name: str) -> None:
        self.copies[name] += 1

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        stages = self._captured, self._lowered, freeze(graph_module.graph), dict(self._before), dict(self._after)
        self.built.append(Built(role, GraphRecord(*stages, role, self._reason)))

    def offloaded(self, blocks: Sequence[Block], role: Role) -> None:
        self.built[-1].blocks = list(blocks)

    def shared(self, pieces: Sequence[Piece], role: Role) -> None:
        self.built[-1].pieces = list(pieces)
        self.built[-1].outer_nodes = list(pieces[0].call.graph.nodes) if pieces else []

    def tuned(self, choice: Choice) -> None:
        self.choices.append(choice)

    def compiled(self, run: aot.Run, role: Role) -> aot.Run:
        self.built[-1].is_compiled = True

        def counted(inputs: list[Any]) -> Sequence[Any]:
            self._recorder.runs += 1
            return run(inputs)

        return counted

    def _freeze(self, graph: fx.Graph) -> fx.GraphModule:
        now = wiring(graph)
        if len(now) != len(self._wiring) or not all(map(operator.is_, now, self._wiring)):
            self._wiring, self._frozen = now, freeze(graph)
        return self._frozen
