"""The forward pass of a captured graph in functional ATen, before autograd is traced, and the way back from it.

The captured graph is read in runs of plain ops, between which a mode may change or anything else may happen. A value
that needs a gradient or is mutated leaves its run as an output, and enters the next as a new input. Checkpoints are
opened, each as runs of its own. Other values, such as masks, are known throughout.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, graph_modules, operators
from fxgraft.graph import edit, meta
from fxgraft.graph.captured import is_plain_op, overloads_called, packet_called
from fxgraft.graph.symbols import always_equal
from fxgraft.graph.traits import is_custom
from fxgraft.graph.values import attribute, tensors_in, value_of
from fxgraft.lower.tracing import Dialect, trace

Autocast = tuple[tuple[Any, ...], ...]
"""The arguments of each `torch.autocast` that is open, from the outermost on."""


@dataclass(frozen=True)
class Call:
    """A call is a captured node with its place among the runs."""

    node: fx.Node
    run: int
    autocast: Autocast = ()


class Forward:
    """Holds a captured graph's forward pass as `module`, and tells which captured node each of its nodes is from."""

    def __init__(self, captured: fx.GraphModule, inputs: Sequence[Any], dialect: Dialect) -> None:
        self._flat, self._runs = fx.Graph(), itertools.count()
        self.calls: list[Call] = []
        self._values: list[tuple[Call, fx.Node]] = []
        """The captured nodes, as each run knows them, each with its node in the flat graph."""
        self.private_writes: list[fx.Node] = []
        """The in-place calls whose old value nothing reads afterwards, and which are traced as writes to a copy."""
        given = zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=False)
        self._weights = {node for node, value in given if graph_modules.is_weight(node, value)}
        devices = {tensor.device.type for node in captured.graph.nodes for tensor in tensors_in(value_of(node))}
        on = filter(torch.is_autocast_enabled, filter(torch.amp.is_autocast_available, devices))
        self.autocast: Autocast = tuple((device, torch.get_autocast_dtype(device)) for device in on)
        self._read(captured.graph, {}, self.autocast)
        self._captured: dict[tuple[fx.Graph, Any], fx.Node] = {}
        self.module = self._trace(dialect)

    def call_of(self, node: fx.Node) -> Call | None:
        """Return the captured call that was lowered to this node, among others."""
        position = node.meta.get("custom", {}).get(meta.POSITION)
        return None if position is None else self.calls[position]

    def captured(self, node: fx.Node, graph: fx.Graph) -> fx.Node | None:
        """Return the first node of a captured graph or checkpoint that has this node's value, if one has."""
        return self._captured.get((graph, _key(node)))

    def _read(self, graph: fx.Graph, known: dict[fx.Node, fx.Node], autocast: Autocast) -> None:
        run = next(self._runs)
        aliases: dict[Any, list[fx.Node]] = defaultdict(list)

        def note(node: fx.Node, flat: fx.Node) -> fx.Node:
            known[node] = flat
            self._values.append((Call(node, run), flat))
            return flat

        def read(node: fx.Node) -> fx.Node:
            if node in known:
                return known[node]
            with self._flat.inserting_before(None):
                flat = self._flat.placeholder(f"input_{len(self._values)}")
            flat.meta = {"example_value": value_of(node)} | ({meta.WEIGHT: True} if node in self._weights else {})
            return note(node, flat)

        for node in graph.nodes:
            if node.op == "placeholder" and (node in known or isinstance(value_of(node), torch.SymInt)):
                note(node, read(node))
            elif _is_traceable(node, known) and (not _may_write(node) or _writes_privately(node, aliases)):
                note(node, self._copy(Call(node, run, autocast), read))
            elif node.op not in ("placeholder", "get_attr"):
                run = next(self._runs)
                known = {source: flat for source, flat in known.items() if _is_fixed(source)}
                if node.target is graph_modules.ENTER_AUTOCAST:
                    autocast = (*autocast, node.args[:3])
                elif node.target is graph_modules.CONTEXTS[graph_modules.ENTER_AUTOCAST]:
                    autocast = autocast[:-1]
                elif graph_modules.is_checkpoint(node):
                    body = attribute(node.args[0]).graph
                    given = list(zip(body.find_nodes(op="placeholder"), node.args[1:], strict=False))
                    self._weights |= {inner for inner, outer in given if outer in self._weights}
                    self._read(body, {inner: known[outer] for inner, outer in given if outer in known}, autocast)
            for tensor in tensors_in(value_of(node)):
                aliases[fakes.storage_of(tensor)].append(node)

    def _copy(self, call: Call, read: Any) -> fx.Node:
        added = [self._flat.node_copy(call.node, read)]
        if _may_write(call.node):
            self.private_writes.append(call.node)
            added.append(write_to_copy(added[0]))
        for node in added:
            meta.set_custom(node, meta.POSITION, len(self.calls))
        self.calls.append(call)
        return added[0]

    def _trace(self, dialect: Dialect) -> fx.GraphModule:
        """Trace with every value as an output, which shows its node. Then keep those that leave their run."""
        values = [pair for pair in self._values if isinstance(value_of(pair[0].node), (torch.Tensor, *fakes.SYMBOLIC))]
        self._flat.output([flat for _, flat in values])
        calls, mode = self.calls, fakes.mode_of([])

        class Interpreter(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                position = node.meta.get("custom", {}).get(meta.POSITION)
                with under_autocast(() if position is None else calls[position].autocast):
                    return super().run_node(node)

        inputs = sorted(self._flat.find_nodes(op="placeholder"))
        args = [fakes.fresh(value_of(node), mode) for node in inputs]
        with fx.traceback.preserve_node_meta():
            traced = trace(Interpreter(fakes.lazy_module(torch.nn.Module(), self._flat)).run, args, mode, dialect)
        for flat, lowered in zip(inputs, traced.placeholders, strict=True):
            lowered.meta.update({key: flat.meta[key] for key in flat.meta.keys() & {meta.WEIGHT}})
        runs = {call.node: call.run for call in calls}
        leaving: dict[fx.Node, None] = {}
        for (call, _), lowered in zip(values, traced.outputs, strict=False):
            if isinstance(lowered, fx.Node) and (lowered.op == "placeholder" or torch.is_tensor(value_of(lowered))):
                self._captured.setdefault((call.node.graph, _key(lowered)), call.node)
                if any(runs.get(user) != call.run for user in call.node.users):
                    leaving[lowered] = None
        traced.module.graph.output_node().args = (list(leaving),)
        traced.module.graph.eliminate_dead_code()
        return traced.module


def write_to_copy(write: fx.Node) -> fx.Node:
    """Have an in-place call mutate a copy of its first argument, and return the node of that copy."""
    target: Any = write.args[0]
    with write.graph.inserting_before(write):
        copy = write.graph.call_method("clone", (target,))
    copy.meta = edit.provenance(write) | {"example_value": value_of(write)}
    write.update_arg(0, copy)
    return copy


@contextmanager
def under_autocast(autocast: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for args in autocast:
            stack.enter_context(torch.autocast(*args, cache_enabled=False))  # type: ignore[misc]
        yield


def _key(node: fx.Node) -> Any:
    return fakes.to_sympy(value_of(node)) if isinstance(value_of(node), fakes.SYMBOLIC) else node


def _is_traceable(node: fx.Node, known: Container[fx.Node]) -> bool:
    """Return whether a captured call can be traced again, which one that makes a size from data cannot."""
    if not is_plain_op(node) or node.meta.get("unbacked_bindings") or node.target == "item":
        return False
    kinds = (fakes.FakeTensor, *fakes.SYMBOLIC)
    is_flat = all(type(value_of(source)) in kinds or source in known for source in node.all_input_nodes)
    tensors = tensors_in(value_of(node))
    return is_flat and all(type(tensor) is fakes.FakeTensor and tensor.layout == torch.strided for tensor in tensors)


def _is_fixed(node: fx.Node) -> bool:
    return not any(tensor.requires_grad or fakes.was_written(tensor) for tensor in tensors_in(value_of(node)))


def _may_write(node: fx.Node) -> bool:
    mutable = (operators.schema_of(op).is_mutable for op in overloads_called(node) if is_custom(op))
    return _is_in_place(node) or value_of(node) is None or "out" in node.kwargs or any(mutable)


def _is_in_place(node: fx.Node) -> bool:
    name = packet_called(node) or ""
    return name.startswith("aten::") and name.endswith("_")


def _writes_privately(node: fx.Node, aliases: dict[Any, list[fx.Node]]) -> bool:
    """Return whether only its result shows what an in-place call does, once later calls read that for its argument."""
    target: Any = node.args[0] if node.args else None
    tensor = value_of(target)
    if not (_is_in_place(node) and torch.is_tensor(tensor) and torch.is_tensor(value_of(node))):
        return False
    sharing = aliases[fakes.storage_of(tensor)]
    is_seen = any(alias.op in ("placeholder", "get_attr") for alias in sharing) or any(
        user > node for alias in sharing if alias is not target for user in alias.users
    )
    if is_seen or not always_equal([tensor.numel()], [fakes.span(tensor.shape, tensor.stride())]):
        return False
    target.replace_all_uses_with(node, lambda user: user > node)
    return True
