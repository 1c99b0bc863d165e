"""Lowering a repeated layer once, and copying its nodes into the flat graph that passes see."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxgraft._torch import aot, fakes
from fxgraft.errors import headline
from fxgraft.graph import edit, effects, meta
from fxgraft.graph.captured import is_plain_op
from fxgraft.graph.identity import identify, reads_offsets
from fxgraft.graph.repeats import find_layers
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.values import is_number, signature, value_of
from fxgraft.lower.stand_ins import Hidden, StandIns
from fxgraft.lower.tracing import Dialect, trace

log = logging.getLogger(__name__)

_SHORTEST_PART = 6


def lower_layers_once(captured: fx.GraphModule, dialect: Dialect, stand_ins: StandIns) -> dict[fx.Node, Layer]:
    """Put one call in the place of each repeated layer that is a pure function of its inputs. Return those calls."""
    calls = [node for node in captured.graph.nodes if node.op not in ("placeholder", "output")]
    bodies: dict[Hashable, fx.GraphModule | None] = {}
    hidden = {}

    def hide(nodes: Sequence[fx.Node]) -> bool:
        inputs, outputs = edit.boundary(nodes)
        if not outputs or not _may_be_pure(nodes, inputs, outputs):
            return False
        layer = edit.extract(nodes, inputs, outputs)
        key = identify(layer), tuple(map(is_outside, nodes))
        if key not in bodies:
            bodies[key] = _lowered(layer, dialect)
        if (body := bodies[key]) is not None:
            lowered = Layer(layer, body, stand_ins)
            hidden[_replace(nodes, inputs, outputs, lowered)] = lowered
        return body is not None

    for stack in find_layers(calls, len(calls), skip=_size_arithmetic(captured.graph).__contains__):
        for nodes in stack:
            if not hide(nodes) and all(map(is_plain_op, nodes)):
                for part in _between_writes(nodes):
                    hide(part)
    captured.recompile()
    return hidden


def _size_arithmetic(graph: fx.Graph) -> set[fx.Node]:
    """Return the sizes that come from no tensor. Dynamo computes each once, which sets the first layer apart."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if isinstance(value_of(node), torch.SymInt) and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _between_writes(nodes: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Return the longer runs of a layer that keep clear of what is written, such as its KV cache."""

    def touches_written(node: fx.Node) -> bool:
        values = map(value_of, node.all_input_nodes)
        return any(isinstance(value, torch.Tensor) and fakes.was_written(value) for value in values)

    runs = [list(run) for touches, run in itertools.groupby(nodes, touches_written) if not touches]
    return [run for run in runs if _SHORTEST_PART <= len(run) < len(nodes)]


def _may_be_pure(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bool:
    values = [value_of(node) for node in nodes]
    return (
        all(type(value_of(node)) in (fakes.FakeTensor, torch.SymInt) for node in inputs)
        and all(type(value_of(node)) is fakes.FakeTensor for node in outputs)
        and all(map(is_plain_op, nodes))
        and not any(isinstance(value, torch.SymFloat) or fakes.depends_on_data(value) for value in values)
        and not any(getattr(value_of(node), "requires_grad", False) for node in outputs)
        and not aot.autocast_is_on()
    )


def _lowered(layer: fx.GraphModule, dialect: Dialect) -> fx.GraphModule | None:
    """Return the layer in functional ATen; None if AOTAutograd must see it, for its writes, effects or aliasing."""
    mode = fakes.mode_of([])
    args = [fakes.fresh(value_of(node), mode) for node in layer.graph.find_nodes(op="placeholder")]
    body = trace_if_pure(layer, args, dialect)
    return body if body is not None and has_own_results(body.graph) else None


def trace_if_pure(part: fx.GraphModule, args: Sequence[Any], dialect: Dialect) -> fx.GraphModule | None:
    """Return a part of a captured graph in functional ATen, unless it has an effect or can tell its inputs' offsets."""
    for position, node in enumerate(part.graph.nodes):  # So that each traced node tells which it came from.
        meta.set_custom(node, meta.POSITION, position)
    try:
        with fx.traceback.preserve_node_meta():
            traced = trace(fx.Interpreter(part).run, args, fakes.mode_of(args), replace(dialect, finish=None))
    except Exception as error:
        log.info("A part of the graph is left to AOTAutograd, as lowering it alone raised %s", headline(error))
        return None
    pure = not traced.written and not any(map(effects.has_effect, traced.module.graph.nodes))
    return traced.module if pure and not reads_offsets(traced.module) else None


def has_own_results(graph: fx.Graph) -> bool:
    """Return whether each tensor returned is an input as it stands, or is new and shares storage with no other."""
    results: Any = graph.output_node().args[0]
    if not all(isinstance(result, fx.Node) for result in results):
        return False
    roots = [effects.root(result) for result in results if result.op != "placeholder" and not is_number(result)]
    return len(set(roots)) == len(roots) and all(root.op == "call_function" for root in roots)


class Layer:
    """This stands for one occurrence of a layer, as a call in the captured graph."""

    def __init__(self, captured: fx.GraphModule, body: fx.GraphModule, stand_ins: StandIns) -> None:
        self.captured, self._body, self._stand_ins = captured, body, stand_ins
        self._placeholders: list[fx.Node] = list(body.graph.find_nodes(op="placeholder"))
        self._inputs = list(map(value_of, self._placeholders))
        self._outputs: Any = body.graph.output_node().args[0]

    def was_lowered_for(self, args: Sequence[Any]) -> bool:
        return signature(args) == signature(self._inputs)

    def inline(self, graph: fx.Graph, inputs: Sequence[Any], more: Mapping[str, Any] | None = None) -> list[Any]:
        """Add the lowered nodes, each with the provenance of its captured call and `more`. Return the results."""
        outputs, copies = edit.inline(graph, self._body, inputs, more)
        sources = list(self.captured.graph.nodes)
        for copy in copies.values():
            copy.meta["custom"] = custom = dict(copy.meta.get("custom", {}))
            if meta.POSITION in custom:
                copy.meta.update(edit.provenance(sources[custom.pop(meta.POSITION)]))
        return outputs

    def call(self, *args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        as_lowered = self.was_lowered_for(args) and all(map(aot.is_plain, tensors))
        if not as_lowered or aot.autocast_is_on() or aot.needs_gradient(tensors) or self._stand_ins.chosen_backends():
            return fx.Interpreter(self.captured).run(*args)
        sizes = [arg for arg in args if not isinstance(arg, torch.Tensor)]
        made = iter(self._stand_ins.call(Hidden(self._results, self._emit), tensors, sizes))
        given = dict(zip(self._placeholders, args, strict=True))  # Such as `x.to(x.device)` hands on.
        return [given[node] if node in given else next(made) for node in self._outputs]

    def _results(self, tensors: list[torch.Tensor], sizes: list[Any]) -> list[torch.Tensor]:
        made = [node for node in self._outputs if node.op != "placeholder"]
        return [fakes.fresh(value_of(node), fakes.mode_of(tensors), offset=True) for node in made]

    def _emit(self, stand_in: fx.Node, tensors: list[Any], sizes: list[Any]) -> list[fx.Node]:
        inputs = [(tensors if isinstance(value, torch.Tensor) else sizes).pop(0) for value in self._inputs]
        tag = {key: value for key, value in stand_in.meta.items() if key == "partitioner_tag"}
        results = zip(self._outputs, self.inline(stand_in.graph, inputs, tag), strict=True)
        return [result for node, result in results if node.op != "placeholder"]


def _replace(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node], layer: Layer) -> fx.Node:
    def repeated_layer(*args: Any) -> Any:
        return layer.call(*args)

    graph, inside = nodes[0].graph, set(nodes)
    with graph.inserting_before(nodes[-1].next):
        call = graph.call_function(repeated_layer, tuple(inputs))
        items = edit.items_of(call, [edit.provenance(node) | {"example_value": value_of(node)} for node in outputs])
    for node, item in zip(outputs, items, strict=True):
        node.replace_all_uses_with(item, lambda user: user not in inside)
    edit.erase_unused(nodes)
    return call
