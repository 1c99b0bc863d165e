"""Replaying a piece as a CUDA graph."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxgraft._torch import fakes
from fxgraft.graph import effects
from fxgraft.graph.values import value_of
from fxgraft.observer import Code, Piece

Record = Callable[[Callable[[], Sequence[Any]]], tuple[Callable[[], None], Sequence[Any]]]
"""Records a call without running it. Gives what replays it, and the outputs that each replay overwrites."""

_MOST_SHAPES = 64
_MOST_RECORDINGS = 4
"""Of one shape. A piece that needs more has weights or written inputs that keep moving, and runs unrecorded."""


def replayed(pieces: Sequence[Piece], codes: Sequence[Code]) -> list[Code]:
    """Return the codes, with CUDA graphs for the pieces that can have them. Those of one device share their memory."""
    recorders = functools.cache(_recorder)
    lock = threading.Lock()
    return [
        code if (device := _only_gpu(piece)) is None else Replayed(code, _written(piece), recorders(device), lock)
        for piece, code in zip(pieces, codes, strict=True)
    ]


@dataclass
class _Recording:
    addresses: dict[int, int]
    """Of the inputs that are read where they lie."""
    copies: dict[int, torch.Tensor]
    replay: Callable[[], None]
    outputs: Sequence[Any]


@dataclass
class _Shape:
    still: dict[int, int]
    """The inputs that have not been seen to move, with their addresses."""
    recordings: list[_Recording] = field(default_factory=list)


class Replayed:
    """Runs a piece's code: as it is at the first call with some sizes, recorded at the second, and replayed later.

    Weights and written inputs are never copied: one that has moved gets a new recording.
    """

    def __init__(self, code: Code, written: Collection[int], record: Record, lock: threading.Lock) -> None:
        self._code, self._written, self._record, self._lock = code, written, record, lock
        self._shapes: dict[Hashable, _Shape] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        with self._lock:
            recording = self._recording_for(args)
            if recording is not None:
                for position, copy in recording.copies.items():
                    _unexpanded(copy).copy_(_unexpanded(args[position]))
                recording.replay()
                return [_copy(output) if isinstance(output, torch.Tensor) else output for output in recording.outputs]
        return self._code(*args)

    def _recording_for(self, args: Sequence[Any]) -> _Recording | None:
        # The guards of the whole graph fix all else, and a piece takes each size that it depends on as an argument.
        key = tuple(arg for arg in args if not isinstance(arg, torch.Tensor))
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) < _MOST_SHAPES:
                tensors = [(at, arg) for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
                self._shapes[key] = _Shape({at: arg.data_ptr() for at, arg in tensors})
            return None
        for recording in shape.recordings:
            if all(args[at].data_ptr() == address for at, address in recording.addresses.items()):
                return recording
        if len(shape.recordings) == _MOST_RECORDINGS:
            return None
        shape.recordings.insert(0, self._new_recording(shape, args))
        return shape.recordings[0]

    def _new_recording(self, shape: _Shape, args: Sequence[Any]) -> _Recording:
        shape.still = {at: address for at, address in shape.still.items() if args[at].data_ptr() == address}
        addresses, copies = {}, {}
        for at, arg in enumerate(args):
            if at in shape.still or at in self._written or isinstance(arg, torch.nn.Parameter):
                addresses[at] = arg.data_ptr()
            elif isinstance(arg, torch.Tensor):
                with torch.inference_mode(False), torch.no_grad():  # Later calls write to it, in either mode.
                    copies[at] = _copy(arg)
        inputs = [copies.get(at, arg) for at, arg in enumerate(args)]
        return _Recording(addresses, copies, *self._record(lambda: self._code(*inputs)))


def _recorder(device: torch.device) -> Record:
    """Return a recorder with one pool. Outputs are copied after each replay, so its graphs may replay in any order."""
    pool = torch.cuda.graph_pool_handle()

    def record(call: Callable[[], Sequence[Any]]) -> tuple[Callable[[], None], Sequence[Any]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            outputs = call()
        return graph.replay, outputs

    return record


def _only_gpu(piece: Piece) -> torch.device | None:
    """Return the GPU that a piece runs on, if nothing in it needs the CPU or other ranks."""
    nodes = piece.graph.graph.nodes
    values = fakes.tree_leaves([value_of(node) for node in nodes if node.op != "output"])
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    branches = any(isinstance(child, torch.fx.GraphModule) for child in piece.graph.children())
    if len(devices) != 1 or branches or any(map(effects.is_ordered, nodes)) or any(map(fakes.depends_on_data, values)):
        return None
    return next((device for device in devices if device.type == "cuda"), None)


def _written(piece: Piece) -> set[int]:
    graph = piece.graph.graph
    roots = effects.written_roots(graph)
    return {at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in roots}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    _unexpanded(copy).copy_(_unexpanded(tensor))
    return copy


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that has each element once, as `copy_` refuses to write one several times."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if step else 1) for step in strides)] if 0 in strides else tensor
