"""Torch's CUDA graph trees, which `mode="reduce-overhead"` asks for, around code that is compiled already.

Inductor would put each piece into the tree itself. But it sees a piece as a whole inference graph with no weights, so
it would copy every weight at each call, skip a piece that mutates a cache, and free what a backward pass still needs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.compilers.inductor import config
from fxgraft.observer import Code, Role

SETTING = "triton.cudagraphs"


def are_asked_for(entries: Mapping[str, Any]) -> bool:
    return bool(config.setting(SETTING, entries))


def first_unsafe_node(module: fx.GraphModule) -> fx.Node | None:
    """Return the first call that Inductor would keep out of a CUDA graph."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    return get_first_incompatible_cudagraph_node(module)


class InTree:
    """Runs `code`, that of `graph`, in the tree of a GPU. The inputs at the positions `static` are not copied."""

    def __init__(
        self,
        code: Code,
        graph: fx.Graph,
        device: torch.device,
        static: Sequence[int],
        mutated: Sequence[int],
        role: Role,
    ) -> None:
        from torch._inductor import compile_fx, cudagraph_utils

        def boxed(inputs: list[Any]) -> list[Any]:
            outputs = code(*inputs)
            inputs.clear()
            return list(outputs)

        self._mutated = mutated
        outputs: Any = graph.output_node().args[0]
        with config.configured({"triton.cudagraph_trees": True}):
            self._run = compile_fx.cudagraphify(
                boxed,
                static_input_idxs=static,
                device_index=device.index,
                stack_traces=[node.meta.get("stack_trace") for node in outputs],
                is_backward=role == "backward",
                is_inference=role == "inference",
                placeholders=tuple(cudagraph_utils.get_placeholder_info(graph)),
                mutated_input_idxs=tuple(mutated),
            )

    def __call__(self, *args: Any) -> Sequence[Any]:
        for at in self._mutated:
            args[at].data_ptr()  # This tells a `WriteWatch`, as a replay cannot.
        return self._run(list(args))

    def __reduce__(self) -> NoReturn:
        raise Unkeyable("torch's CUDA graph trees need Dynamo to tell their steps apart; use cuda_graphs=True")


def end_backward() -> None:
    """Tell the trees of a backward pass that ran outside them. They free nothing while one is pending."""
    from torch._inductor.cudagraph_trees import get_manager

    for index in range(torch.cuda.device_count()):
        if (manager := get_manager(index, create_if_none_exists=False)) is not None:
            manager.set_to_running_backward()
