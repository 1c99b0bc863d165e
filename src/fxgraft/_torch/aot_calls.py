"""What AOTAutograd's wrappers do around a call of the graph that is being compiled, as data.

Each function gives a reason in place of its result for whatever the data could not say.
"""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors as named
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext

from fxgraft._torch.aot import input_position

Path = tuple[Any, ...]
"""The position of a captured graph's input, or the name of a tensor that it holds; then functions to apply in turn."""

_OWN_MEMORY = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
_OF_INPUT = (OutputType.is_input, OutputType.alias_of_input)


@dataclass(frozen=True)
class Output:
    base: int | None
    """What it is, or is a view of, counted through the inputs and then the results."""
    is_view: bool
    requires_grad: bool
    hides_view: bool


@dataclass(frozen=True)
class Wrapping:
    inputs: list[Path]
    written: tuple[int, ...]
    outputs: list[Output]
    has_aliases: bool
    names: list[str]
    """AOTAutograd's names for the outputs and their bases. The results after those are saved for the backward graph."""
    saved_numbers: int
    saved_tensors: int
    saved_unchecked: int
    """How many of the tensors, at the end, autograd does not check for later writes."""
    grad_mode: bool | None
    """The grad mode that the call leaves behind, if it changes it."""

    @property
    def returned(self) -> int:
        return len(self.names)


def wrapping(lowered: fx.Graph) -> Wrapping | str:
    """Describe the calls of an inference or a forward graph."""
    metadata: Any = TracingContext.get().fw_metadata
    paths: list[Any] = [_path(node.meta.get("desc")) for node in lowered.find_nodes(op="placeholder")]
    if metadata is None:  # From `aot.without_autograd`.
        outputs = [Output(input_position(node), False, False, False) for node, _ in _results(lowered)]
        return Wrapping(paths, (), outputs, _has_aliases(outputs), [], 0, 0, 0, None)
    if metadata.tokens or metadata.is_rng_op_functionalized:
        return "the graph calls an op with ordered effects"
    if metadata.num_mutated_inp_runtime_indices or metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw:
        return "the graph reshapes an input in place, or writes to one that needs a gradient"
    if None in paths:
        return "the graph writes to inputs that share storage"
    results, count = _results(lowered), len(metadata.output_info)
    if not all(type(name) is named.PlainAOTOutput for _, name in results[:count]):
        return "an output is a tensor subclass"
    outputs = []
    for info in metadata.output_info:
        kind, first = info.output_type, len(paths) + count
        if kind in _OF_INPUT or kind is OutputType.alias_of_intermediate_base_is_user_output:
            first = 0 if kind in _OF_INPUT else len(paths)
        base = None if kind in _OWN_MEMORY else first + info.base_idx
        is_view = base is not None and kind is not OutputType.is_input
        outputs.append(Output(base, is_view, info.requires_grad, kind is OutputType.unsafe_view_alias))
    returned = count + metadata.num_intermediate_bases
    tensors = sum(isinstance(node.meta.get("val"), torch.Tensor) for node, _ in results[returned:])
    return Wrapping(
        inputs=paths,
        written=tuple(metadata.mutated_graph_handled_indices_seen_by_autograd),
        outputs=outputs,
        has_aliases=_has_aliases(outputs),
        names=[repr(name) for _, name in results[:returned]],
        saved_numbers=len(results) - returned - tensors,
        saved_tensors=tensors,
        saved_unchecked=getattr(metadata, "num_tensors_saved_with_no_vc_check", None) or 0,
        grad_mode=metadata.grad_enabled_mutation,
    )


def _has_aliases(outputs: list[Output]) -> bool:
    return any(output.base is not None for output in outputs)


def backward_wrapping(lowered: fx.Graph, forward: Wrapping) -> tuple[dict[fx.Node, int], list[int | None]] | str:
    """Return which forward result each tangent is for, and which result is the gradient of each forward input."""
    inputs, saved = lowered.find_nodes(op="placeholder"), forward.saved_numbers + forward.saved_tensors
    kinds = [isinstance(node.meta.get("val"), torch.Tensor) for node in inputs[:saved]]
    numbers = all(
        isinstance(node.meta.get("val"), (int, torch.SymInt, torch.SymFloat)) for node in inputs[: kinds.count(False)]
    )
    tangents = {node: repr(getattr(node.meta.get("desc"), "output", None)) for node in inputs[saved:]}
    is_in_order = numbers and kinds == [False] * forward.saved_numbers + [True] * forward.saved_tensors
    if not is_in_order or not all(name in forward.names for name in tangents.values()):
        return "the backward graph takes more than saved tensors and plain gradients, as it does for a tensor's hook"
    gradients = {}
    for at, (node, name) in enumerate(_results(lowered)):
        if node is not None and (type(name) is not named.GradAOTOutput or _path(name.grad_of) not in forward.inputs):
            return "a gradient is a tensor subclass"
        gradients[node and _path(name.grad_of)] = at
    positions = {node: forward.names.index(name) for node, name in tangents.items()}
    return positions, [gradients.get(path) if len(path) == 1 else None for path in forward.inputs]


def _results(lowered: fx.Graph) -> list[tuple[Any, Any]]:
    output: Any = lowered.output_node()
    return list(itertools.zip_longest(output.args[0], output.meta["desc"]))


def _path(name: Any) -> Path | None:
    kind = type(name)
    if kind in (named.PlainAOTInput, named.BufferAOTInput, named.ParamAOTInput):
        return (name.idx if kind is named.PlainAOTInput else name.target,)
    if kind is named.SubclassGetAttrAOTInput:
        step: Any = operator.attrgetter(name.attr)
    elif kind in (named.SubclassSizeAOTInput, named.SubclassStrideAOTInput):
        step = operator.methodcaller("size" if kind is named.SubclassSizeAOTInput else "stride", name.idx)
    else:
        return None
    return (base := _path(name.base)) and (*base, step)


def as_no_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def detached_if_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor to save that does not keep its base's autograd graph alive."""
    return tensor.detach() if tensor._is_view() else tensor
