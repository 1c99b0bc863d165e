"""AOTAutograd, set up to keep writes to inputs in the graph."""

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


def autograd(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    inference: Callable[[fx.GraphModule], Run],
    joint: Callable[[fx.GraphModule, int], None],
    forward: Callable[[fx.GraphModule], Run],
    backward: Callable[[fx.GraphModule], Run],
) -> Callable[..., Any]:
    """Lower `captured`. `joint` may edit the training graph, given its number of forward outputs."""
    # Imported here, as a warm start needs neither and they would be a third of it.
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def compiler(build: Callable[[fx.GraphModule], Run]) -> Callable[..., Any]:
        def compile_graph(module: fx.GraphModule, _: Any) -> Run:
            run = build(module)
            if (context := TracingContext.try_get()) and context.fw_metadata:
                context.fw_metadata.bw_donated_idxs = []  # Autograd takes None to mean that some were donated.

            def boxed(args: list[Any]) -> Sequence[Any]:
                return run(args)

            boxed._boxed_call = True  # type: ignore[attr-defined]
            return boxed

        return compile_graph

    def partition(module: fx.GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        joint(module, num_fwd_outputs)
        with functorch_config.patch(cse=False):  # That is left to `joint`, which knows what may be merged.
            return min_cut_rematerialization_partition(module, joint_inputs, num_fwd_outputs=num_fwd_outputs, **options)

    # A donated buffer is one that the backward's compiler may overwrite. No piece does, and donating would forbid
    # `retain_graph=True`.
    with functorch_config.patch(donated_buffer=False, backward_pass_autocast=_backward_autocast()):
        return aot_autograd(
            inference_compiler=compiler(inference),
            fw_compiler=compiler(forward),
            bw_compiler=compiler(backward),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(captured, inputs)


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


def working_copy(captured: fx.GraphModule) -> fx.GraphModule:
    """A copy to edit, with the notes that Dynamo leaves for AOTAutograd. Fake values and weights are shared."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(captured.graph, copies))
    graph.set_codegen(captured.graph._codegen)
    for node in captured.graph.find_nodes(op="placeholder"):
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    module = fakes.lazy_module(captured, graph)
    module.meta.update(captured.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(captured, name):
            setattr(module, name, getattr(captured, name))
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(module, name, working_copy(child))
    return module


def call_like(module: fx.GraphModule, original: fx.GraphModule) -> None:
    """Have `module` take and give values as `original` does, such as an exported module's nested ones."""
    module.graph.set_codegen(original.graph._codegen)
    module.recompile()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor that AOTAutograd is tracing stands for a `torch.Tensor`, and no subclass."""
    return type(tensor) is FunctionalTensor and not torch._C._are_functorch_transforms_active()


def needs_gradient(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def autocast_is_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def input_position(placeholder: fx.Node) -> int | None:
    """Which input of the captured graph a lowered graph's placeholder is, if it is one as it stands."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def source_name(captured_placeholder: fx.Node) -> str:
    """Return the expression by which the frame reaches an input of the captured graph."""
    source = getattr(captured_placeholder, "_dynamo_source", None)
    return captured_placeholder.name if source is None else source.name


def is_weight(captured_placeholder: fx.Node, value: Any) -> bool:
    """Whether an input of the captured graph is a parameter or a buffer."""
    static = captured_placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value, torch.nn.Parameter) or (isinstance(value, torch.Tensor) and bool(static))


def outputs_rebuilt_from_inputs() -> set[int]:
    """Positions among the outputs of the graph now being compiled that AOTAutograd makes again from an input."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata:
        return set()
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = (OutputType.alias_of_input, OutputType.is_input)
    return {first + i for i, each in enumerate(metadata.output_info) if each.output_type in kinds}
