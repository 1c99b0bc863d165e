"""Getting the real values that reach each site, in one run of the graph, without keeping them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import aot, fakes
from fxgraft.errors import headline, is_out_of_memory
from fxgraft.graph import edit
from fxgraft.graph.subgraphs import all_nodes, inner_modules
from fxgraft.report.records import GraphRecord
from fxgraft.rewrite.before_autograd import EarlySite
from fxgraft.testing.trials.evaluate import Auditor, evaluate, safe_to_write
from fxgraft.testing.values.randomness import seeded

log = logging.getLogger(__name__)
_UNKNOWN = object()


class Shadow:
    """A shadow is a copy of a graph in which no rule fires. Each site gets a probe, which is called with its inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self.module = edit.working_copy(graph)
        self._copies = dict(zip(all_nodes(graph), all_nodes(self.module.graph), strict=True))
        self._graphs = {node.graph: copy.graph for node, copy in self._copies.items()}
        self._probes: list[fx.Node] = []

    def add(self, live: fx.Graph, inputs: Sequence[fx.Node], probe: Callable[..., None]) -> None:
        """Add a probe. `live` is the original graph or a branch in it; `inputs` may come from earlier replacements."""
        graph, args = self._graphs[live], tuple(map(self._copy, inputs))
        with _after(graph, args):
            self._probes.append(graph.call_function(probe, args))

    def run(self, inputs: Sequence[Any]) -> None:
        graph = self.module.graph
        wanted = [probe for probe in self._probes if probe.graph is graph]
        if len(wanted) < len(self._probes):
            wanted += [user for node in graph.find_nodes(op="get_attr") for user in node.users]
            for module in inner_modules(graph):
                module.recompile()
        missing = [_UNKNOWN] * (len(graph.find_nodes(op="placeholder")) - len(inputs))
        with seeded(0):
            evaluate(graph, [*safe_to_write(graph, inputs), *missing], wanted, _call_if_possible)

    def _copy(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            graph = self._graphs[node.graph]
            with _after(graph, [self._copy(source) for source in node.all_input_nodes]):
                self._copies[node] = edit.copy_node(node, graph, graph.owning_module, self._copies.__getitem__)
        return self._copies[node]


class EarlyShadow:
    """This does the same for the sites that were replaced before autograd, by running the captured graph."""

    def __init__(self, record: GraphRecord, note: Callable[[str], None]) -> None:
        self._record, self._note = record, note
        self.probes: dict[EarlySite, Callable[..., None]] = {}

    def run(self, inputs: Sequence[Any]) -> None:
        def visit(site: EarlySite, values: Sequence[Any]) -> None:
            with fakes.as_lowered():
                self.probes[site](*fakes.tree_map_only(Tensor, Tensor.detach, values))

        try:
            if (given := captured_inputs(self._record, inputs)) is None:
                raise LookupError("some of its inputs are merged or unpacked")
            with seeded(0):
                next(iter(self.probes)).replay(safe_to_write(self._record.captured.graph, given), visit)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._note(f"Not every site with its own backward was checked alone, as that raised {headline(error)}")


def captured_inputs(record: GraphRecord, inputs: Sequence[Any]) -> list[Any] | None:
    """Return the inputs of the captured graph, if all are among the lowered graph's."""
    places = [aot.input_position(node) for node in record.lowered.graph.find_nodes(op="placeholder")]
    given = dict(zip(places, inputs, strict=False))
    wanted = range(len(record.captured.graph.find_nodes(op="placeholder")))
    return [given[at] for at in wanted] if record.role != "backward" and all(at in given for at in wanted) else None


def _after(graph: fx.Graph, nodes: Sequence[fx.Node]) -> Any:
    latest = max([*nodes, *graph.find_nodes(op="placeholder")[-1:]], default=None)
    return graph.inserting_before(None) if latest is None else graph.inserting_after(latest)


def _call_if_possible(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a call if it can run: a replacement that raises must not keep any site from being checked."""
    if any(leaf is _UNKNOWN for leaf in fakes.tree_leaves((args, kwargs))):
        return _UNKNOWN
    try:
        return Auditor()(node, args, kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.info("%s raised, so the sites that read it are not checked", node.name, exc_info=True)
        return _UNKNOWN
