"""Running a lowered graph without AOTAutograd's wrapper, where that has next to nothing to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import BufferAOTInput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext

from fxgraft._torch import aot
from fxgraft.observer import Run


@dataclass(frozen=True)
class BareCall:
    """All that is left of the wrapper. `written` are the positions of the inputs that the graph writes."""

    written: tuple[int, ...]
    returned: Mapping[int, int]
    """For each output that is one of the inputs, that input's position."""

    def __call__(self, run: Run, *args: Any) -> Sequence[Any]:
        if self.written:
            torch.autograd.graph.increment_version([args[position] for position in self.written])
        with torch.no_grad(), torch._C._DisableAutocast():
            outputs = list(run(list(args)))
        for output, position in self.returned.items():
            outputs[output] = args[position]
        return outputs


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
    simple = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.is_input)
    bare = (
        positions == [None] * constant_count + list(range(input_count))
        and not (metadata.tokens or metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and metadata.grad_enabled_mutation is None
        and not metadata.is_rng_op_functionalized
        and all(each.output_type in simple for each in metadata.output_info)
        and all(isinstance(getattr(each, "unwrapped_idx", None), int) for each in metadata.subclass_fw_graph_out_meta)
    )
    outputs: Any = enumerate(metadata.output_info)
    returned = {i: each.base_idx for i, each in outputs if each.output_type is OutputType.is_input}
    return BareCall(tuple(metadata.mutated_graph_handled_indices_seen_by_autograd), returned) if bare else None
