"""The delegate's public face."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxgraft.delegates.onnx.frozen import Freezable, gains_by_embedding
from fxgraft.delegates.onnx.session import Provider, Session, checked_providers
from fxgraft.delegates.onnx.support import OnnxSupport
from fxgraft.graph.meta import CACHE, WEIGHT


class OnnxRuntime:
    """This delegate runs on ONNX Runtime the calls that are shown to give PyTorch's result there.

    Args:
        providers: Execution providers, as `onnxruntime.InferenceSession` takes them. The default is the CPU's.
        frozen_weights: Whether to embed a copy of the weights, so that the runtime packs them. A change is still seen.
        threads: The size of a session's thread pool. The default is `torch.get_num_threads()`.

    >>> offload = fg.Offload(fg.delegates.OnnxRuntime(threads=1), require_full=True)
    >>> torch.compile(lambda x: x.exp().sum(), backend=fg.Backend(compiler="eager", offload=offload))(torch.zeros(3))
    tensor(3.)
    """

    name = "OnnxRuntime"
    decompose = False
    """It decomposes for itself, and only where that is shown to keep the result."""
    picklable = True

    def __init__(
        self,
        providers: str | Sequence[Provider] | None = None,
        *,
        frozen_weights: bool = False,
        threads: int | None = None,
    ) -> None:
        self.providers, self.frozen_weights, self.threads = checked_providers(providers), frozen_weights, threads
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads is a positive number, or None for as many as torch has, not {threads!r}")

    def supports(self, node: fx.Node) -> bool:
        return self.why_not(node) is None

    def why_not(self, node: fx.Node) -> str | None:
        return OnnxSupport.of(self.providers).why_not(node)

    def compile(self, graph_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., list[torch.Tensor]]:
        model = OnnxSupport.of(self.providers).model(graph_module, graph_module.meta.get(CACHE))
        threads = self.threads
        live = Session(model, self.providers, threads)  # If the runtime cannot load it, the block falls back.
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        for node in placeholders:
            node.meta[WEIGHT] = self.frozen_weights and node.meta.get(WEIGHT) and gains_by_embedding(node)
        weights = [position for position, node in enumerate(placeholders) if node.meta[WEIGHT]]
        return Freezable(model, weights, self.providers, threads) if weights else live

    def pack(self, code: Freezable, weights: Mapping[str, torch.Tensor]) -> Callable[..., list[torch.Tensor]]:
        return code.frozen(tuple(weights))

    def __repr__(self) -> str:
        return f"OnnxRuntime({list(self.providers)}, frozen_weights={self.frozen_weights}, threads={self.threads})"
