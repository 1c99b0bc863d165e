"""Running a lowered graph without AOTAutograd's wrapper, where that has next to nothing to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import BufferAOTInput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext

from fxgraft._torch import aot


@dataclass(frozen=True)
class BareCall:
    """All that is left of the wrapper. `written` are the positions of the inputs that the graph writes."""

    written: tuple[int, ...]

    def __call__(self, run: aot.Run, *args: Any) -> Sequence[Any]:
        if self.written:
            torch.autograd.graph.increment_version([args[position] for position in self.written])
        with torch.no_grad(), torch._C._DisableAutocast():
            return run(list(args))


def lifted_constants(lowered: fx.GraphModule) -> list[str]:
    """The names of the module's own tensors, which AOTAutograd passes before the inputs."""
    descriptions = [node.meta.get("desc") for node in lowered.graph.find_nodes(op="placeholder")]
    return [each.target for each in descriptions if isinstance(each, BufferAOTInput)]


def bare_call(lowered: fx.GraphModule, input_count: int, constant_count: int = 0) -> BareCall | None:
    """For the inference graph now being compiled, if its inputs and outputs are those of the graph it was made from."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata:
        return None
    positions = [aot.input_position(node) for node in lowered.graph.find_nodes(op="placeholder")]
    own_storage = (OutputType.non_alias, OutputType.unsafe_view_alias)
    bare = (
        positions == [None] * constant_count + list(range(input_count))
        and not (metadata.tokens or metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and metadata.grad_enabled_mutation is None
        and not metadata.is_rng_op_functionalized
        and all(each.output_type in own_storage for each in metadata.output_info)
        and all(isinstance(getattr(each, "unwrapped_idx", None), int) for each in metadata.subclass_fw_graph_out_meta)
    )
    return BareCall(tuple(metadata.mutated_graph_handled_indices_seen_by_autograd)) if bare else None
