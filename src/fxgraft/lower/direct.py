"""Lowering a pure inference graph of repeated layers without AOTAutograd.

AOTAutograd would run the graph twice, and make several fakes of each weight, only to learn that nothing is written,
aliased or differentiated. Here the calls between the layers are traced once, and joined with the layers' own nodes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxgraft._torch import aot, fakes
from fxgraft.graph import edit, effects
from fxgraft.graph.captured import is_plain_op
from fxgraft.graph.values import nodes_in, tensors_in, value_of
from fxgraft.lower.layers import Layer, has_own_results, trace_if_pure
from fxgraft.lower.stand_ins import StandIns
from fxgraft.lower.tracing import Dialect


def may_be_pure(captured: fx.GraphModule, inputs: Sequence[Any], layers: Mapping[fx.Node, Layer]) -> bool:
    """Return whether the graph is worth a try: plain ops on plain tensors and sizes, that need no gradient."""
    graph, env = captured.graph, fakes.mode_of([]).shape_env
    given = [value_of(node) for node in graph.find_nodes(op="placeholder")]
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output") and node not in layers]
    results = graph.output_node().args[0]
    return (
        not (aot.autocast_is_on() or aot.transforms_are_on() or aot.needs_gradient(tensors_in(given)))
        and env is not None
        and env is fakes.mode_of(given).shape_env  # As it is only inside Dynamo's call of the backend.
        and all(symbol.is_integer for symbol in env.backed_var_to_val)  # AOTAutograd decides what becomes of a float.
        and all(type(value) in (torch.Tensor, nn.Parameter, torch.SymInt) for value in inputs)
        and all(map(_can_cross, given))
        and all(is_plain_op(node) and not fakes.depends_on_data(value_of(node)) for node in calls)
        and not any(isinstance(value_of(node), torch.SymFloat) for node in calls)
        and isinstance(results, (tuple, list))
        and all(isinstance(node, fx.Node) and not getattr(value_of(node), "requires_grad", False) for node in results)
    )


def _can_cross(value: Any) -> bool:
    """Return whether `_like` gives all that a part can tell of a value, and nothing is known to write it."""
    if type(value) is not fakes.FakeTensor:
        return type(value) is torch.SymInt
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    return is_dense and not (value.is_conj() or value.is_neg() or fakes.was_written(value))


def _like(value: Any) -> Any:
    made = fakes.fresh(value, fakes.mode_of([]), offset=True)
    # Even with gradients off, `matmul` folds its batch for a weight that requires one.
    return made.requires_grad_() if getattr(value, "requires_grad", False) else made


def stitch(captured: fx.GraphModule, layers: Mapping[fx.Node, Layer], stand_ins: StandIns) -> fx.GraphModule | None:
    """Return the lowered graph; None if tracing shows a write, an effect, or a result that is another's view."""
    module = fakes.lazy_module(nn.Module(), graph := fx.Graph())
    lowered: dict[fx.Node, Any] = {}
    mode = fakes.mode_of([])
    for position, node in enumerate(captured.graph.find_nodes(op="placeholder")):
        value, lowered[node] = value_of(node), graph.placeholder(f"arg{position}_1")
        lowered[node].meta["val"] = fakes.fresh(value, mode, offset=True) if torch.is_tensor(value) else value
    sizes = [node for node in lowered if isinstance(value_of(node), torch.SymInt)]
    items = {item for call in layers for item in call.users}
    calls = [node for node in captured.graph.nodes if node.op not in ("placeholder", "output") and node not in items]

    def add_layer(call: fx.Node) -> bool:
        args = [lowered[node] for node in call.args]  # type: ignore[index]
        if not layers[call].was_lowered_for(list(map(value_of, args))):
            return False
        results = layers[call].inline(graph, args)
        lowered.update({item: results[item.args[1]] for item in call.users})  # type: ignore[index]
        return True

    def add_part(nodes: list[fx.Node]) -> bool:
        inputs, outputs = edit.boundary(nodes)
        inputs = list(dict.fromkeys(sizes + inputs))
        if not all(_can_cross(value_of(node)) and isinstance(lowered[node], fx.Node) for node in inputs):
            return False
        if not all(type(value_of(node)) in (fakes.FakeTensor, torch.SymInt) for node in outputs):
            return False
        part = edit.extract(nodes, inputs, outputs)
        values = [value_of(lowered[node] if node in items else node) for node in inputs]
        if (body := trace_if_pure(part, list(map(_like, values)), Dialect())) is None:
            return False
        stand_ins.expand(body)
        results = Layer(part, body, stand_ins).inline(graph, [lowered[node] for node in inputs])
        lowered.update(zip(outputs, results, strict=True))
        return not any(map(effects.has_effect, body.graph.nodes))

    for are_layers, run in itertools.groupby(calls, layers.__contains__):
        nodes = list(run)
        if not (all(map(add_layer, nodes)) if are_layers else add_part(nodes)):
            return None
    graph.output(tuple(map(lowered.__getitem__, nodes_in(captured.graph.output_node().args))))
    return module if has_own_results(graph) else None
