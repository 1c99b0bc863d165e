"""Which parts of a program run as CUDA graphs: each run of neighbouring pieces on one GPU is one graph.

So a model that is cut into a piece for each layer still costs one launch, and its pieces still share their code.
"""

from __future__ import annotations

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from fxgraft._torch import aot, fakes
from fxgraft._torch.operators import OpOverload
from fxgraft.compilers.inductor import config, graph_trees
from fxgraft.graph import effects, op_name
from fxgraft.graph.codegen import PythonCode
from fxgraft.graph.meta import PREPARED, WEIGHT
from fxgraft.graph.outline import is_free, outline
from fxgraft.graph.queries import arguments
from fxgraft.graph.source import where
from fxgraft.graph.values import attribute, is_number, tensors_in, value_of
from fxgraft.observer import Code, Piece, Role, Run
from fxgraft.runtime.program import PieceCall
from fxgraft.runtime.recordings import Replayed

log = logging.getLogger(__name__)

Kind = Literal["recordings", "trees"]


_requested = ContextVar("fxgraft_cuda_graphs", default=False)


def kind_for(cuda_graphs: bool, inductor_config: Mapping[str, Any]) -> Kind | None:
    """Return what replays each call with these options of a backend: our recordings, torch's trees, or nothing."""
    return "recordings" if cuda_graphs else "trees" if graph_trees.are_asked_for(inductor_config) else None


def for_decoding(model: Callable[..., Any], compile_config: Any = None) -> Callable[..., Any]:
    """Return `model`, run with CUDA graphs if transformers would use them. It takes `get_compiled_call`'s place."""
    if compile_config and not config.settings(compile_config.mode, compile_config.options).get(graph_trees.SETTING):
        return model

    def step(*args: Any, **kwargs: Any) -> Any:
        token = _requested.set(True)
        try:
            return model(*args, **kwargs)
        finally:
            _requested.reset(token)

    return step


@dataclass
class _Outer:
    """Runs an outer graph with CUDA graphs; or as it is, if it has `plain` code and the call does not ask for them."""

    graphed: Run
    plain: Run | None
    obstacles: list[str]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self.plain is not None and not _requested.get():
            return self.plain(inputs)
        for obstacle in self.obstacles:
            _warn_once(obstacle)
        return self.graphed(inputs)


def with_cuda_graphs(plain: Run, outer: fx.GraphModule, pieces: Sequence[Piece], kind: Kind | None, role: Role) -> Run:
    """Return what runs a linked outer graph, whose code is `plain`. With no `kind`, only a decode step is replayed."""
    if (kind is None and role != "inference") or gpu_of(outer.graph) is None:
        return plain
    devices = {piece.call: gpu_of(piece.graph.graph) for piece in pieces}
    obstacles = {piece.call: obstacle_in(piece.graph, kind) for piece in pieces if devices[piece.call]}

    def device_of(node: fx.Node) -> torch.device | None:
        return None if obstacles.get(node) else devices.get(node)

    calls = [node for node in outer.graph.nodes if _does_work(node)]
    runs = [(device, list(run)) for device, run in itertools.groupby(calls, device_of) if device is not None]
    mutated = {piece.call.target: _mutated_inputs(piece.graph.graph) for piece in pieces}
    top = outline(outer, [run for _, run in runs], prefix="graphed")
    for call, (device, _) in zip(top.graph.find_nodes(op="call_module"), runs, strict=True):
        code = _graphed(attribute(call), call, mutated, device, kind, role)
        delattr(top, call.target)
        call.op, call.target = "call_function", PieceCall(code)
    if kind == "trees" and role == "backward" and not runs:
        with top.graph.inserting_before(top.graph.output_node()):
            top.graph.call_function(graph_trees.end_backward)
    aot.take_inputs_as_list(top.graph)
    return _Outer(PythonCode.of(top), None if kind else plain, sorted(set(filter(None, obstacles.values()))))


def gpu_of(graph: fx.Graph) -> torch.device | None:
    """Return the first GPU on which a graph has a tensor."""
    tensors = tensors_in([value_of(node) for node in graph.nodes])
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


def obstacle_in(piece: fx.GraphModule, kind: Kind | None) -> str | None:
    """Return why a piece on a GPU cannot be captured, if so."""
    if any(isinstance(child, fx.GraphModule) for child in piece.children()):
        return "it has control flow"
    device, unsafe = gpu_of(piece.graph), graph_trees.first_unsafe_node(piece)
    for node in piece.graph.nodes:
        value = value_of(node)
        # The fake of a fused attention call puts its seed on the meta device.
        if others := {tensor.device for tensor in tensors_in(value) if not tensor.is_meta} - {device}:
            reason = f"has a tensor on {others.pop()}"
        elif node.op == "placeholder" and not (isinstance(value, torch.Tensor) or is_number(node)):
            reason = "is neither a tensor nor a number"
        elif effects.is_ordered(node):
            reason = "is a collective or has an effect"
        elif node is unsafe or any(map(fakes.depends_on_data, fakes.tree_leaves(value))):
            reason = "needs the host"
        elif kind == "recordings" and isinstance(node.target, OpOverload) and arguments(node).get("dropout_p"):
            reason = "keeps its seed on the GPU only when it is captured, and its backward might not be"
        else:
            continue
        return f"{'an input' if node.op == 'placeholder' else f'{op_name(node)} at {where(node)}'} {reason}"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("A piece runs without a CUDA graph, as %s", obstacle)


def _does_work(node: fx.Node) -> bool:
    return node.op not in ("placeholder", "output") and node.target is not operator.getitem and not is_free(node)


def _mutated_inputs(graph: fx.Graph) -> list[int]:
    roots = effects.written_roots(graph)
    return [at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in roots]


def _graphed(
    run: fx.GraphModule,
    call: fx.Node,
    mutated: Mapping[Any, list[int]],
    device: torch.device,
    kind: Kind | None,
    role: Role,
) -> Code:
    """Return the code for one run of pieces. `mutated` has the positions that each piece's call mutates."""
    roots = {effects.root(node.args[at]) for node in run.graph.nodes for at in mutated.get(node.target, ())}
    written = [at for at, node in enumerate(run.graph.find_nodes(op="placeholder")) if node in roots]
    given: Any = call.args
    static = [at for at, node in enumerate(given) if node.meta.get(WEIGHT) or node.meta.get(PREPARED)]
    if kind == "trees":
        return graph_trees.InTree(PythonCode.of(run), run.graph, device, static, written, role)
    return Replayed(PythonCode.of(run), device, static, written)
