"""Running a lowered graph node by node on real values, which it leaves as they were."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import effects
from fxgraft.graph.subgraphs import all_nodes
from fxgraft.graph.values import attribute, value_of
from fxgraft.testing.values.tensors import copies, storage_key

Caller = Callable[[fx.Node, Sequence[Any], Mapping[str, Any]], Any]


def call(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return (attribute(node) if node.op == "call_module" else node.target)(*args, **kwargs)  # type: ignore[operator]


def evaluate(
    graph: fx.Graph, inputs: Sequence[Any], wanted: Sequence[fx.Node] | None = None, caller: Caller = call
) -> list[Any]:
    """The graph's outputs or, running only what leads to them, the values of `wanted`. It may write `inputs`."""
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    results = outputs_of(graph) if wanted is None else list(wanted)
    needed = graph.nodes if wanted is None else sorted(ancestors(wanted))
    nodes = [node for node in needed if node.op not in ("placeholder", "output")]
    last_use: dict[fx.Node, fx.Node | None] = {each: node for node in nodes for each in (node, *node.all_input_nodes)}
    last_use.update({each: None for each in results if isinstance(each, fx.Node)})
    with fakes.as_lowered():
        for node in nodes:
            if node.op == "get_attr":
                values[node] = attribute(node)
            else:
                values[node] = caller(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
            for each in (node, *node.all_input_nodes):
                if last_use[each] is node:
                    del values[each]
    return list(fx.node.map_arg(results, values.__getitem__))


def outputs_of(graph: fx.Graph) -> list[Any]:
    return fakes.tree_leaves(graph.output_node().args[0])


def ancestors(nodes: Iterable[fx.Node], stop: Collection[fx.Node] = ()) -> set[fx.Node]:
    """The nodes and all that they read, up to but without `stop`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(each for each in node.all_input_nodes if each not in stop)
    return found


def safe_to_write(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with copies of those that the graph writes, and of all that share their storage."""
    if any("example_value" in node.meta for node in graph.nodes):  # A captured graph does not show its writes.
        return copies(inputs)
    written = effects.written_roots(graph)
    places = [at for at, node in enumerate(graph.find_nodes(op="placeholder")[: len(inputs)]) if node in written]
    keys = {storage_key(inputs[at]) for at in places} - {None}
    places = [at for at, value in enumerate(inputs) if at in places or storage_key(value) in keys]
    copied = dict(zip(places, copies([inputs[at] for at in places]), strict=True))
    return [copied.get(at, value) for at, value in enumerate(inputs)]


def with_tangents(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any] | None:
    """The inputs of a forward graph, then random gradients for those of the joint graph; None if no size is known."""
    wanted = [value_of(node) for node in graph.find_nodes(op="placeholder")]
    known: dict[Any, int] = {}
    for fake, real in zip(wanted, inputs, strict=False):
        pairs = zip(fake.shape, real.shape, strict=False) if isinstance(fake, torch.Tensor) else [(fake, real)]
        known.update({fakes.to_sympy(symbol): size for symbol, size in pairs if isinstance(symbol, torch.SymInt)})
    values, generator = list(inputs), torch.Generator().manual_seed(0)
    for fake in wanted[len(inputs) :]:
        sizes = [sympy.sympify(fakes.to_sympy(each)).xreplace(known) for each in (*fake.shape, *fake.stride())]
        if any(sympy.sympify(each).free_symbols for each in sizes):
            return None
        shape, strides = list(map(int, sizes[: fake.dim()])), list(map(int, sizes[fake.dim() :]))
        tangent = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
        values.append(tangent.copy_(torch.randn(shape, generator=generator, device="cpu")))
    return values


def may_communicate(graph: fx.Graph) -> bool:
    """Whether running the graph may need other processes to run it too."""
    return effects.has_other_ranks() and any(
        effects.is_ordered(node) or effects.is_custom(node) for node in all_nodes(graph)
    )
