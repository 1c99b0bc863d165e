"""Peers that take an exported model. Each saves what it builds, so that its warm start is a load."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxgraft._torch import fakes
from fxgraft.cli.bench.results import narrowest_float, tensors_of
from fxgraft.cli.models import LoadedModel
from fxgraft.graph.values import tensors_in


class _Flat(nn.Module):
    """Takes and returns only tensors, and none in bfloat16, which NumPy lacks."""

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__()
        self.model, self._call = loaded.model, (loaded.args, loaded.kwargs)
        self.inputs = tuple(map(_for_numpy, tensors_in(self._call)))
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        args, kwargs = fakes.tree_map_only(Tensor, lambda example: next(given).to(example.dtype), self._call)
        return tuple(map(_for_numpy, tensors_of(self.model(*args, **kwargs))))


def onnxruntime_call(loaded: LoadedModel, folder: Path) -> Callable[[], Any]:
    """Return the model's call on ONNX Runtime, with all its graph optimisations."""
    import onnxruntime

    flat, path = _Flat(loaded), folder / "model.onnx"
    if not path.exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        warnings.simplefilter("ignore")  # The process is a worker, and the exporter talks a lot.
        with torch.no_grad():
            torch.onnx.export(flat, flat.inputs, path, input_names=_names(flat), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    arrays = dict(zip(_names(flat), _arrays(flat), strict=True))
    feed = {given.name: arrays[given.name] for given in session.get_inputs()}
    return lambda: list(map(torch.from_numpy, session.run(None, feed)))


def openvino_call(loaded: LoadedModel, folder: Path) -> Callable[[], Any]:
    """Return the model's call on OpenVINO, in the model's own precision. Left alone, it might pick a lower one."""
    import openvino

    flat, path = _Flat(loaded), folder / "model.xml"
    if not path.exists():
        with torch.no_grad():
            exported = torch.export.export(flat, flat.inputs)
        openvino.save_model(openvino.convert_model(exported), path, compress_to_fp16=False)
    settings = {
        "INFERENCE_PRECISION_HINT": {torch.bfloat16: "bf16", torch.float16: "f16"}.get(narrowest_float(loaded), "f32"),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    request, arrays = openvino.Core().compile_model(path, "CPU", settings).create_infer_request(), _arrays(flat)
    return lambda: list(map(torch.from_numpy, request.infer(arrays, share_inputs=True, share_outputs=True).values()))


def _for_numpy(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _names(flat: _Flat) -> list[str]:
    return [f"input_{position}" for position in range(len(flat.inputs))]


def _arrays(flat: _Flat) -> list[numpy.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in flat.inputs]
