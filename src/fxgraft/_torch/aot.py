"""AOTAutograd, set up to keep input mutations in the graph, and what it knows of the graph being compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._subclasses.functional_tensor import FunctionalTensor

from fxgraft._torch import fakes, versions
from fxgraft.observer import Run

versions.require_recent()

from torch._functorch._aot_autograd.descriptors import BufferAOTInput, PlainAOTInput, PlainAOTOutput  # noqa: E402


def autograd(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    inference: Callable[[fx.GraphModule], Run],
    joint: Callable[[fx.GraphModule, int], bool],
    forward: Callable[[fx.GraphModule], Run],
    backward: Callable[[fx.GraphModule], Run],
) -> Callable[..., Any]:
    """Lower `captured`. `joint` may edit the training graph, given its number of forward outputs.

    It returns whether the backward may compute again what its matrix products read.
    """
    # Imported here, as a warm start needs neither and they would be a third of it.
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def compiler(build: Callable[[fx.GraphModule], Run]) -> Callable[..., Any]:
        def compile_graph(module: fx.GraphModule, _: Any) -> Run:
            run = build(module)
            if metadata := _metadata():
                metadata.bw_donated_idxs = []  # Autograd takes None to mean that some were donated.

            def boxed(args: list[Any]) -> Sequence[Any]:
                return run(args)

            boxed._boxed_call = True  # type: ignore[attr-defined]
            return boxed

        return compile_graph

    def partition(module: fx.GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        recomputes = joint(module, num_fwd_outputs)
        more = {"ban_recompute_materialized_backward": False} if recomputes else {}
        with functorch_config.patch({"cse": False, **more}):  # CSE is left to `joint`, which knows what may be merged.
            parts = min_cut_rematerialization_partition(
                module, joint_inputs, num_fwd_outputs=num_fwd_outputs, **options
            )
        names = module.graph.output_node().meta["desc"][:num_fwd_outputs]
        parts[0].graph.output_node().meta.setdefault("desc", names)  # Lost if it saves the state of the RNG.
        return parts

    # Torch's donation of saved tensors would forbid `retain_graph=True`.
    with functorch_config.patch(donated_buffer=False, backward_pass_autocast=_backward_autocast()):
        return aot_autograd(
            inference_compiler=compiler(inference),
            fw_compiler=compiler(forward),
            bw_compiler=compiler(backward),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(captured, inputs)


def without_autograd(lowered: fx.GraphModule, build: Callable[[fx.GraphModule], Run]) -> Callable[..., Any]:
    """Do for a graph with no write, view of an input or gradient the little that AOTAutograd would."""
    from torch._functorch._aot_autograd import runtime_wrappers

    output: Any = lowered.graph.output_node()
    output.meta["desc"] = list(map(PlainAOTOutput, range(len(output.args[0]))))
    for position, node in enumerate(lowered.graph.find_nodes(op="placeholder")):
        node.meta["desc"] = PlainAOTInput(position)
    shapes = [getattr(node.meta["val"], "shape", ()) for node in output.args[0]]
    axes = [{axis for axis, size in enumerate(shape) if fakes.symbols_in(size)} for shape in shapes]
    marks = [(position, dynamic) for position, dynamic in enumerate(axes) if dynamic]
    passed = [(at, given) for at, node in enumerate(output.args[0]) if (given := input_position(node)) is not None]
    helpers = vars(runtime_wrappers)  # A later frame takes the marked sizes to be dynamic from the start.
    mark = helpers.get("mark_dynamo_propagated_dynamic_indices") or helpers["maybe_mark_dynamic_helper"]
    with fakes.running_fake(fakes.mode_of([])):
        run = build(lowered)

    def call(*inputs: Any) -> Sequence[Any]:
        with torch.no_grad():
            results = list(run(list(inputs)))
        for position, given in passed:
            results[position] = inputs[given]
        for position, dynamic in marks:
            mark(results[position], dynamic)
        return results

    return call


def _metadata() -> Any:
    context = TracingContext.try_get()
    return context and context.fw_metadata


def _backward_autocast() -> Any:
    """Trace the backward pass outside autocast, where `backward()` is meant to be called, unless the user chose a mode.

    Under the forward's autocast, the gradient of a region that has switched it off would be computed in half precision.
    """
    chosen = functorch_config.backward_pass_autocast
    return "off" if chosen == "same_as_forward" else chosen


def eliminate_common_subexpressions(joint: fx.GraphModule) -> None:
    """Merge equal calls, as the partitioner does when left to itself."""
    from torch._functorch.compile_utils import fx_graph_cse

    if functorch_config.cse:
        joint.graph.eliminate_dead_code()
        joint.graph = fx_graph_cse(joint.graph)


def take_inputs_as_list(graph: fx.Graph) -> None:
    """Have the graph's code take one list of inputs, and empty it."""
    graph.set_codegen(fx.graph._BoxedCodeGen())


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor that AOTAutograd is tracing stands for a `torch.Tensor`, and no subclass."""
    return type(tensor) is FunctionalTensor and not transforms_are_on()


def needs_gradient(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def transforms_are_on() -> bool:
    return torch._C._are_functorch_transforms_active()


def autocast_is_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def input_position(placeholder: fx.Node) -> int | None:
    """Return which input of the captured graph a lowered graph's placeholder is, if it is one as it stands."""
    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def drop_additions(lowered: fx.Graph, input_count: int) -> bool:
    """Have an inference graph take and return what the captured one does, and tell whether that could be done."""
    output: Any = lowered.output_node()
    results = list(zip(output.args[0], output.meta["desc"], strict=True))
    output.args = (tuple(result for result, description in results if isinstance(description, PlainAOTOutput)),)
    for node in lowered.find_nodes(op="placeholder"):
        if input_position(node) is None and not node.users:  # A token for ordered effects.
            lowered.erase_node(node)
    leaves_writes = any(type(description).__name__.endswith("MutationAOTOutput") for _, description in results)
    positions = list(map(input_position, lowered.find_nodes(op="placeholder")))
    return positions == list(range(input_count)) and not leaves_writes


def outputs_rebuilt_from_inputs() -> set[int]:
    """Return the positions of this compile's outputs that AOTAutograd makes again from an input."""
    if not (metadata := _metadata()):
        return set()
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = (OutputType.alias_of_input, OutputType.is_input)
    return {first + i for i, output in enumerate(metadata.output_info) if output.output_type in kinds}


def lifted_constants(lowered: fx.GraphModule) -> list[str]:
    """Return the names of the module's own tensors, which AOTAutograd passes before the inputs."""
    descriptions = [node.meta.get("desc") for node in lowered.graph.find_nodes(op="placeholder")]
    return [description.target for description in descriptions if isinstance(description, BufferAOTInput)]


def needs_no_wrapper(lowered: fx.GraphModule, input_count: int, constant_count: int) -> bool:
    """Return whether this compile's inference graph takes and returns what the captured one does."""
    if not (metadata := _metadata()):
        return False
    positions = [input_position(node) for node in lowered.graph.find_nodes(op="placeholder")]
    simple = (OutputType.non_alias, OutputType.unsafe_view_alias)
    return (
        positions == [None] * constant_count + list(range(input_count))
        and not (metadata.tokens or metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and metadata.grad_enabled_mutation is None
        and not metadata.is_rng_op_functionalized
        and all(output.output_type in simple for output in metadata.output_info)
        and all(isinstance(getattr(meta, "unwrapped_idx", None), int) for meta in metadata.subclass_fw_graph_out_meta)
    )
