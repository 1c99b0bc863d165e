"""Sessions with weights embedded.

One compiled graph serves every instance of a model, and one block every layer like it. So weights are embedded at the
first call that brings them, and each set of parameters has a session of its own for as long as it lives.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from fxgraft._torch.counters import version_of
from fxgraft.delegates.onnx.session import Session


@dataclass
class _Entry:
    session: Session
    watchers: list[weakref.ref[torch.Tensor]]
    buffers: list[tuple[int, weakref.ref[torch.Tensor], int | None]]
    """The position, identity and write count of each embedded weight that is no parameter."""

    def is_current(self, args: Sequence[Any]) -> bool:
        return all(args[i] is tensor() and version_of(args[i]) == count for i, tensor, count in self.buffers)


class FrozenSessions:
    """A buffer that changes is state and no weight, so from then on buffers are read live."""

    def __init__(
        self, model: bytes, weights: Sequence[int], start: Callable[[bytes, dict[str, torch.Tensor]], Session]
    ) -> None:
        self._model, self._weights, self._start = model, weights, start
        self._entries: dict[Hashable, _Entry] = {}
        self._parameters: list[int] | None = None
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        if self._parameters is None:
            self._parameters = [i for i in self._weights if isinstance(args[i], torch.nn.Parameter)]
        key = tuple([id(args[i]) for i in self._parameters])
        entry = self._entries.get(key)
        if entry is None or not entry.is_current(args):
            with self._lock:
                entry = self._entries[key] = self._embed(key, args, self._parameters, with_buffers=entry is None)
        return entry.session(*args)

    def _embed(self, key: Hashable, args: Sequence[Any], parameters: Sequence[int], with_buffers: bool) -> _Entry:
        others = [i for i in self._weights if with_buffers and i not in parameters]
        buffers = [(i, weakref.ref(args[i]), version_of(args[i])) for i in others if version_of(args[i]) is not None]
        weights = {f"input{i}": args[i] for i in (*parameters, *(each[0] for each in buffers))}
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (sessions := owner()) is not None:
                sessions._entries.pop(key, None)

        watchers = [weakref.ref(args[i], forget) for i in parameters]
        return _Entry(self._start(_with_initializers(self._model, weights), weights), watchers, buffers)


def _with_initializers(model: bytes, weights: dict[str, torch.Tensor]) -> bytes:
    """The weights' data stays outside the model, which could not hold more than 2 GB."""
    proto = onnx.load_model_from_string(model)
    for value in [each for each in proto.graph.input if each.name in weights]:
        initializer = proto.graph.initializer.add(name=value.name, data_type=value.type.tensor_type.elem_type)
        initializer.dims.extend(weights[value.name].shape)
        initializer.data_location = onnx.TensorProto.EXTERNAL
        initializer.external_data.add(key="location", value="embedded")
        proto.graph.input.remove(value)
    return proto.SerializeToString()
