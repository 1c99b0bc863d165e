"""Checking the shortcuts of `fg.compile` with no list of dangers: capture again with none, and compare the graphs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from fxgraft.backend import Backend
from fxgraft.capture import global_state, isolation
from fxgraft.errors import headline, is_out_of_memory
from fxgraft.frontend.options import Options
from fxgraft.frontend.start import Start
from fxgraft.frontend.starter import Starter
from fxgraft.graph import op_name
from fxgraft.graph.effects import has_other_ranks
from fxgraft.graph.listing import Listing, input_names
from fxgraft.graph.source import where
from fxgraft.observer import Observer, Role, Where
from fxgraft.testing.blame.findings import Finding
from fxgraft.testing.calls.workload import Observation, Workload, compare
from fxgraft.testing.values.tolerance import Tolerance

_REUSE = "layer reuse", "Layer reuse"
_WARM = "warm start", "The warm start"


@dataclass
class _Capture(Observer):
    """This keeps the graphs and the results of one run of the workload under `fg.compile`."""

    lowered_graphs: list[Listing] = field(default_factory=list)
    final_graphs: list[Listing] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)

    def captured(self, graph_module: fx.GraphModule) -> Observer:
        self._inputs = input_names(graph_module.graph)
        return self

    def lowered(self, graph_module: fx.GraphModule, joint: bool) -> None:
        self.lowered_graphs.append(Listing(graph_module, self._inputs))

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        if role == "inference":
            self.final_graphs.append(Listing(graph_module, self._inputs))


class Oracle:
    """The oracle holds layer reuse and the stored captures of `backend` against captures that take no shortcut."""

    def __init__(self, workload: Workload, backend: Backend, dynamic: bool | None, tolerance: Tolerance) -> None:
        self._workload, self._backend, self._dynamic, self._tolerance = workload, backend, dynamic, tolerance
        self.reused = 0
        self.stored = 0
        """How many calls a stored capture serves."""
        self.misses: list[str] = []

    def faults(self) -> Iterator[Finding]:
        yield from self.of_layer_reuse()
        if not has_other_ranks():  # A collective would hang unless every rank had a stored capture.
            yield from self.of_warm_starts()

    def of_layer_reuse(self, always: bool = False) -> Iterator[Finding]:
        """Yield what differs with reuse. Unless `always`, a model none of whose layers is reused is captured once."""
        bare = self._backend.replace(passes={})
        try:
            short = self._capture(self._workload, bare, reuse_layers=True)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            yield Finding(*_REUSE, Where(), f"fg.compile raised {headline(isolation.cause_of(error))}")
            return
        self.reused = sum(tally.reused for start in short.starts for tally in start.layers.values())
        if not (self.reused or always or has_other_ranks()):
            return
        long = self._capture(self._workload, bare, reuse_layers=False)
        if len(short.lowered_graphs) != len(long.lowered_graphs):
            counts = len(short.lowered_graphs), len(long.lowered_graphs)
            yield Finding(*_REUSE, Where(), "it gives {} graphs, and tracing every layer gives {}".format(*counts))
        for traced, copied in zip(long.lowered_graphs, short.lowered_graphs, strict=False):
            if (node := traced.first_difference(copied)) is not None:
                yield Finding(*_REUSE, where(node), f"the graph differs from the traced one at {op_name(node)}")
        for at, observations in enumerate(zip(short.observations, long.observations, strict=True)):
            yield from self._differences(_REUSE, self._workload, at, *observations)

    def of_warm_starts(self) -> Iterator[Finding]:
        """Yield how each stored capture that would serve a call differs from a new one."""
        for call in self._workload.calls:
            starter = Starter(self._workload.function, Options(self._backend, self._dynamic), [])
            alone = self._workload.only(call)
            with torch.set_grad_enabled(alone.grad or torch.is_grad_enabled()):
                loaded, self.misses = starter.stored(*call)
            if loaded is None:
                continue
            self.stored += 1
            new = self._capture(alone, self._backend, reuse_layers=False)
            digest = (
                loaded.program and not (loaded.frame.graph_break or self._backend.offload) and loaded.program.digest
            )
            if any(digest and graph.is_static and graph.digest != digest for graph in new.final_graphs):
                yield Finding(*_WARM, Where(), "the stored graph is not the one that a new capture gives")
            (observation,) = alone.run(starter)
            yield from self._differences(_WARM, alone, 0, observation, *new.observations)

    def _differences(
        self, who: tuple[str, str], workload: Workload, at: int, got: Observation, want: Observation
    ) -> list[Finding]:
        """Compare what no graph shows too, such as a number that is returned. Compilers draw other random numbers."""
        measures = compare(workload, at, got, want, self._tolerance)
        return [] if want.is_random else [Finding(*who, Where(), str(measure)) for measure in measures if measure.fault]

    def _capture(self, workload: Workload, backend: Backend, reuse_layers: bool) -> _Capture:
        seen = _Capture()
        settings = {"compiler": "eager", "tune": False, "cache": False, "sizes": (), "cuda_graphs": False}
        backend = backend.replace(observer=seen, offload=None, post_grad_passes={}, inductor_config={}, **settings)
        with isolation.apart(lambda held: getattr(held, "backend", None) and held.backend.observer is seen):
            compiled = Starter(workload.function, Options(backend, self._dynamic, None, reuse_layers), seen.starts)
            with global_state.fixed_floats():
                seen.observations = list(workload.run(compiled))
        return seen
