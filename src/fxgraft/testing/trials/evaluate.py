"""Running a lowered graph node by node on real values, with each call of a custom op audited.

`fx.Interpreter` runs a whole graph. Here only what leads to some nodes may run, and each value is freed after its last
use among those.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import called_op, effects, op_name
from fxgraft.graph.subgraphs import all_nodes
from fxgraft.graph.values import attribute, describe, value_of
from fxgraft.ops.schema import tensors_in
from fxgraft.testing.trials.audit import Breach, Fault, unlike_fake
from fxgraft.testing.values.tensors import aliases, copies, has_storage, same_bytes, storage_key, whole

Caller = Callable[[fx.Node, Sequence[Any], Mapping[str, Any]], Any]


def call(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return (attribute(node) if node.op == "call_module" else node.target)(*args, **kwargs)  # type: ignore[operator]


class Auditor:
    """An auditor runs calls, undoes undeclared mutations, and keeps the first fault of an op not `excused`."""

    def __init__(self, excused: Collection[Any] = ()) -> None:
        self._excused = excused
        self.fault: Fault | None = None

    def __call__(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not effects.is_custom(node):
            return call(node, args, kwargs)
        leaves, layout = fakes.tree_flatten((node.args, node.kwargs))
        pairs = zip(leaves, layout.flatten_up_to((args, kwargs)), strict=True)
        given = {leaf: value for leaf, value in pairs if isinstance(leaf, fx.Node)}
        inputs = [given[source] for source in node.all_input_nodes]
        tensors = tensors_in(inputs)
        declared = {storage_key(given[source]) for source in effects.written(node)} | {None}
        saved = {at: whole(tensor).clone() for at, tensor in enumerate(tensors) if storage_key(tensor) not in declared}
        try:
            result = call(node, args, kwargs)
        finally:
            mutated = {
                at: tensors[at].clone() for at, data in saved.items() if not same_bytes(whole(tensors[at]), data)
            }
            for at in mutated:
                whole(tensors[at]).copy_(saved[at])
        if self.fault is None and called_op(node) not in self._excused:
            self.fault = _breach(node, inputs, fakes.tree_leaves(result), mutated)
        return result


def evaluate(
    graph: fx.Graph, inputs: Sequence[Any], wanted: Sequence[fx.Node] | None = None, caller: Caller | None = None
) -> list[Any]:
    """Return the graph's outputs or, running only what leads to them, those of `wanted`. It may mutate `inputs`."""
    caller = caller or Auditor()
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    results = outputs_of(graph) if wanted is None else list(wanted)
    needed = graph.nodes if wanted is None else sorted(ancestors(wanted))
    nodes = [node for node in needed if node.op not in ("placeholder", "output")]
    last_use: dict[fx.Node, fx.Node | None] = {read: node for node in nodes for read in (node, *node.all_input_nodes)}
    last_use.update({result: None for result in results if isinstance(result, fx.Node)})
    with fakes.as_lowered():
        for node in nodes:
            if node.op == "get_attr":
                values[node] = attribute(node)
            else:
                values[node] = caller(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
            for read in (node, *node.all_input_nodes):
                if last_use[read] is node:
                    del values[read]
    return list(fx.node.map_arg(results, values.__getitem__))


def outputs_of(graph: fx.Graph) -> list[Any]:
    return fakes.tree_leaves(graph.output_node().args[0])


def ancestors(nodes: Iterable[fx.Node], stop: Collection[fx.Node] = ()) -> set[fx.Node]:
    """Return the nodes and all that they read, up to but without `stop`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(source for source in node.all_input_nodes if source not in stop)
    return found


def safe_to_write(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """Return `inputs`, with copies of those that the graph mutates, and of their aliases."""
    if any("example_value" in node.meta for node in graph.nodes):  # A captured graph does not show its writes.
        return copies(inputs)
    written = effects.written_roots(graph)
    places = [at for at, node in enumerate(graph.find_nodes(op="placeholder")[: len(inputs)]) if node in written]
    keys = {storage_key(inputs[at]) for at in places} - {None}
    places = [at for at, value in enumerate(inputs) if at in places or storage_key(value) in keys]
    copied = dict(zip(places, copies([inputs[at] for at in places]), strict=True))
    return [copied.get(at, value) for at, value in enumerate(inputs)]


def with_tangents(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any] | None:
    """Return a forward graph's inputs, then random tangents for the joint graph; None if a size is not known."""
    wanted = [value_of(node) for node in graph.find_nodes(op="placeholder")]
    known: dict[Any, int] = {}
    for fake, real in zip(wanted, inputs, strict=False):
        pairs = zip(fake.shape, real.shape, strict=False) if isinstance(fake, torch.Tensor) else [(fake, real)]
        known.update({fakes.to_sympy(symbol): size for symbol, size in pairs if isinstance(symbol, torch.SymInt)})
    values, generator = list(inputs), torch.Generator().manual_seed(0)
    for fake in wanted[len(inputs) :]:
        sizes = [sympy.sympify(fakes.to_sympy(size)).xreplace(known) for size in (*fake.shape, *fake.stride())]
        if any(sympy.sympify(size).free_symbols for size in sizes):
            return None
        shape, strides = list(map(int, sizes[: fake.dim()])), list(map(int, sizes[fake.dim() :]))
        tangent = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
        values.append(tangent.copy_(torch.randn(shape, generator=generator, device="cpu")))
    return values


def may_communicate(graph: fx.Graph) -> bool:
    """Return whether running the graph may need other processes to run it too."""
    return effects.has_other_ranks() and any(
        effects.is_ordered(node) or effects.is_custom(node) for node in all_nodes(graph)
    )


def _breach(node: fx.Node, inputs: list[Any], results: list[Any], mutated: Mapping[int, Tensor]) -> Fault | None:
    def fault(sentence: str, claim: str, values: tuple[Any, Any] = (None, None)) -> Fault:
        return Fault(f"{op_name(node)} {sentence}", values=values, breach=Breach(node, inputs, claim))

    given = tensors_in(inputs)
    for at, value in mutated.items():
        sentence = f"writes to an argument ({describe(value)}) that its schema does not declare"
        return fault(
            sentence, f"given[{at}].allclose(inputs()[{at}], 0, 0, equal_nan=True)", (value, given[at].clone())
        )
    owners = {} if effects.viewed(node) else aliases(enumerate([*given, *results]))
    traced = zip(inputs, map(value_of, node.all_input_nodes), strict=True)
    is_as_traced = not any(unlike_fake(real, fake) for real, fake in traced if has_storage(real))
    for at, (real, fake) in enumerate(zip(results, fakes.tree_leaves(value_of(node)), strict=False)):
        if not (has_storage(real) and isinstance(fake, Tensor)):
            continue
        if (owner := owners.get(len(given) + at, len(given))) < len(given):
            claim = f"results[{at}].untyped_storage().data_ptr() != given[{owner}].untyped_storage().data_ptr()"
            return fault("returns memory of one of its arguments, where its schema promises a new tensor", claim)
        if wrong := unlike_fake(real, fake, strides_count=is_as_traced):
            kind, got, promised = wrong
            source = {"shape": "list({}.shape)", "strides": "{}.stride()"}.get(kind, "{}." + kind)
            claim = f"str({source.format(f'results[{at}]')}) == {str(promised)!r}"
            return fault(f"returns a tensor with {kind} {got}, where its fake says {promised}", claim)
    return None
