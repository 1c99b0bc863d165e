"""What graph breaks cost: the sites that the rules find in an eager run's ops, and that no compiled graph ran."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxgraft._torch import fakes, replay
from fxgraft._torch.compiled_calls import MODULE_CALL
from fxgraft._torch.operators import OpOverload, schema_of
from fxgraft.backend import Backend
from fxgraft.graph import edit
from fxgraft.graph.meta import WEIGHT
from fxgraft.graph.traits import aten
from fxgraft.graph.values import tensors_in
from fxgraft.lower.tracing import set_dialects, trace, with_opened
from fxgraft.observer import GraphBreak, MatchedSite, Observer, Where
from fxgraft.rewrite import Rule, run_passes
from fxgraft.testing.calls.workload import Workload

Frames = Sequence[tuple[CodeType, int]]
"""The functions that were running, each with its line, innermost first."""


def with_costs(
    breaks: Sequence[GraphBreak], ran: Sequence[tuple[str, Where]], workload: Workload, backend: Backend
) -> list[GraphBreak]:
    """Return the breaks with their `cost`. `ran` has the rule and place of a site for each time that it ran."""
    possible: list[tuple[str, Where, Frames]] = []

    def recorded(*args: Any, **kwargs: Any) -> Any:
        with _Recording() as recording:
            result = workload.function(*args, **kwargs)
        possible.extend(recording.sites(result, backend))
        return result

    with torch.compiler.set_stance("force_eager"):
        list(workload.run(recorded))
    lost = Counter(rule for rule, _, _ in possible) - Counter(rule for rule, _ in ran)
    at_line = Counter((rule, place.file, place.line) for rule, place in ran)
    costs = [Counter[str]() for _ in breaks]
    for rule, place, frames in possible:
        at_line[rule, place.file, place.line] -= 1
        if at_line[rule, place.file, place.line] < 0 < lost[rule]:
            lost[rule] -= 1
            costs[min(range(len(breaks)), key=lambda at: _distance(breaks[at], frames))][rule] += 1
    return [replace(found, cost=dict(cost)) for found, cost in zip(breaks, costs, strict=True)]


def _distance(found: GraphBreak, frames: Frames) -> tuple[int, int]:
    """Return how many calls out from a site one of the break's functions is met, and how many lines away."""
    for depth, (code, line) in enumerate(frames):
        own = {number for _, _, number in code.co_lines()}
        if near := [abs(at - line) for file, at in found.lines if file == code.co_filename and at in own]:
            return depth, min(near)
    return len(frames), 0


class _Sites(Observer):
    def __init__(self) -> None:
        self.found: list[tuple[str, Where, str]] = []

    def fired(self, name: str, site: MatchedSite) -> None:
        self.found.append((name, site.where, site.outputs[0].meta.get("stack_trace", "")))


class _Recording(replay.TorchDispatchMode):
    """This writes the ops of one eager call into a graph. A tensor that no recorded op gave is an input."""

    def __init__(self) -> None:
        super().__init__()
        self._graph, self._mode, self._nodes = fx.Graph(), fakes.new_mode(), WeakIdKeyDictionary()
        self._inputs: list[Tensor] = []
        self._frames: dict[str, Frames] = {}
        self._paths: dict[nn.Module, str] = {}
        self._buffers: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        provenance = self._provenance()
        given = fakes.tree_map_only(Tensor, self._node, (tuple(args), dict(kwargs or {})))
        result = op(*args, **(kwargs or {}))
        is_gather = op is aten.index.Tensor and all(at is None or at.dtype != torch.bool for at in args[1])
        parts = result if isinstance(result, (tuple, list)) else [result]
        has_fixed_sizes = is_gather or torch.Tag.dynamic_output_shape not in op.tags
        if has_fixed_sizes and (result is None or any(map(torch.is_tensor, parts))):
            node = self._graph.call_function(op, *given)
            node.meta.update(provenance)
            items = edit.items_of(node, [dict(provenance) for _ in parts]) if parts is result else [node]
            self._nodes.update((part, item) for part, item in zip(parts, items, strict=True) if torch.is_tensor(part))
        return result

    def sites(self, result: Any, backend: Backend) -> list[tuple[str, Where, Frames]]:
        """Lower the graph, and return the sites of the backend's rules. A value that only Python read is kept too."""
        returned = [self._nodes[tensor] for tensor in tensors_in(result) if tensor in self._nodes]
        unread = [node for node in self._graph.nodes if not node.users and isinstance(node.target, OpOverload)]
        self._graph.output([*returned, *(node for node in unread if len(schema_of(node.target).returns) == 1)])
        dialect, run = backend.lowering.dialect(), fx.Interpreter(nn.Module(), graph=self._graph).run
        with fx.traceback.preserve_node_meta():
            traced = trace(run, self._inputs, self._mode, dialect)
        for lowered, node in zip(traced.placeholders, self._graph.find_nodes(op="placeholder"), strict=True):
            lowered.meta[WEIGHT] = node.meta[WEIGHT]
        set_dialects(traced.module, with_opened(dialect))
        rules, sites = {name: rule for name, rule in backend.passes.items() if isinstance(rule, Rule)}, _Sites()
        run_passes(rules, traced.module.graph, sites)
        return [(name, place, self._frames.get(stack, ())) for name, place, stack in sites.found]

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            self._nodes[tensor] = self._graph.placeholder("given")
            self._nodes[tensor].meta[WEIGHT] = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
            self._inputs.append(fakes.fresh(tensor, self._mode))
        return self._nodes[tensor]

    def _provenance(self) -> dict[str, Any]:
        """Return the stack and the running modules, as Dynamo would note them."""
        above = itertools.dropwhile(
            lambda entry: entry[0].f_globals is globals(), traceback.walk_stack(sys._getframe())
        )
        stack = list(itertools.takewhile(lambda entry: entry[0].f_globals is not globals(), above))[::-1]
        modules = [frame.f_locals["self"] for frame, _ in stack if frame.f_code.co_name == MODULE_CALL]
        if modules and modules[0] not in self._paths:
            self._paths |= {module: path for path, module in modules[0].named_modules()}
            self._buffers.update(map(id, modules[0].buffers()))
        text = "".join(f'File "{frame.f_code.co_filename}", line {line}, in _\n' for frame, line in stack)
        self._frames.setdefault(text, [(frame.f_code, line) for frame, line in reversed(stack)])
        paths = filter(None, map(self._paths.get, modules))
        return {"stack_trace": text, "nn_module_stack": {path: (f"L['self'].{path}", nn.Module) for path in paths}}
