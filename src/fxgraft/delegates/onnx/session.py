"""Running a model on torch's tensors, with no copy of a contiguous input or of a result."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime as ort
import torch

from fxgraft._torch.storages import address_for_reading
from fxgraft.delegates.onnx.builder import NUMBER_DTYPES, ONNX_DTYPES, input_position

Provider = str | tuple[str, Mapping[str, Any]]

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
"""Errors come as exceptions, and need not be printed too."""


def checked_providers(providers: str | Sequence[Provider] | None) -> tuple[Provider, ...]:
    chosen = (providers,) if isinstance(providers, str) else tuple(providers or [_CPU])
    available = ort.get_available_providers()
    for name in map(_name, chosen):
        if name not in available:
            raise ValueError(f"This build of ONNX Runtime has no provider {name!r}. It has {', '.join(available)}.")
    return chosen


def is_cpu_only(providers: Sequence[Provider]) -> bool:
    return all(_name(provider) == _CPU for provider in providers)


def _name(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


class Session:
    """A session runs a model on a block's arguments. `embedded` has the data of the model's external initializers.

    The runtime's optimiser is off. Its rewrites are not identities, and it can only be told which ones to leave out,
    so a new release would bring new ones.
    """

    def __init__(
        self,
        model: bytes,
        providers: Sequence[Provider],
        threads: int | None = 1,
        embedded: Mapping[str, torch.Tensor] = {},
    ) -> None:
        self._made_of = None if embedded else (model, providers, threads)
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or torch.get_num_threads()
        # Workers spin between the ops of one run, and sleep as soon as it ends, which leaves the cores to torch.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The runtime may go on reading these, so they are copies that live as long as it does.
        self._embedded = list(map(_copied, embedded.values()))
        if embedded:
            options.add_external_initializers(list(embedded), self._embedded)
        self._session = ort.InferenceSession(model, options, list(providers), enable_fallback=False)
        self._inputs = [(input_position(arg.name), arg.name) for arg in self._session.get_inputs()]
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._is_bool = [output.type == "tensor(bool)" for output in self._session.get_outputs()]
        self._reads_in_place = is_cpu_only(providers)
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, self._made_of

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        if not hasattr(self._threads, "binding"):
            self._threads.binding, self._threads.bound = self._session.io_binding(), {}
        binding, bound = self._threads.binding, self._threads.bound
        held = []
        for position, name in self._inputs:
            tensor = args[position]
            if not isinstance(tensor, torch.Tensor):
                held.append(tensor := torch.tensor(tensor, dtype=NUMBER_DTYPES[type(tensor)], device="cpu"))
            elif not tensor.is_contiguous():
                held.append(tensor := tensor.contiguous())
            # A binding is an address, so a weight is bound once and is still read afresh. Other providers copy it.
            place = address_for_reading(tensor), tensor.shape
            if bound.get(name) != place:
                binding.bind_input(name, "cpu", 0, ONNX_DTYPES[tensor.dtype], place[1], place[0])
                bound[name] = place if self._reads_in_place else None
        for name in self._outputs:
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding)
            return list(map(_tensor, binding.get_outputs(), self._is_bool))
        finally:
            binding.clear_binding_outputs()


def _tensor(value: ort.OrtValue, is_bool: bool) -> torch.Tensor:
    tensor = torch.from_dlpack(value._ortvalue)  # In 1.23, which Python 3.10 gets, the wrapper has no DLPack.
    return tensor.view(torch.bool) if is_bool and tensor.dtype == torch.uint8 else tensor


def _copied(tensor: torch.Tensor) -> ort.OrtValue:
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    array = tensor.detach().clone(memory_format=torch.contiguous_format).view(bits).numpy()
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ONNX_DTYPES[tensor.dtype])
