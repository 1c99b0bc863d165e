"""What Dynamo and `torch.export` keep in a `GraphModule`, besides calls of ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

EXPORT_GUARDS = "_guards_fn"
"""The child module through which an exported program checks its inputs."""

LOG_USAGE = torch._C._log_api_usage_once
SET_GRAD_MODE = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp._enter_autocast
CONTEXTS: dict[Any, Any] = {
    ENTER_AUTOCAST: torch.amp._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode: torch.autograd.grad_mode._exit_inference_mode,
}
"""What opens a `with` block in a captured graph, and what closes it."""


def is_checkpoint(node: fx.Node) -> bool:
    """Return whether a captured call is a `checkpoint`. It takes its body, and then the body's inputs."""
    return getattr(node.target, "__name__", "") in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def call_like(module: fx.GraphModule, original: fx.GraphModule) -> None:
    """Make `module` take and return values as `original` does, such as an exported module's nested ones."""
    module.graph.set_codegen(original.graph._codegen)
    module.recompile()


def copy_dynamo_notes(copy: fx.GraphModule, original: fx.GraphModule) -> None:
    """Give a copy the attributes that Dynamo leaves for AOTAutograd on a module and its placeholders."""
    inputs = (module.graph.find_nodes(op="placeholder") for module in (copy, original))
    for target, source in [(copy, original), *zip(*inputs, strict=True)]:
        for name in ("_dynamo_source", "_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
            if hasattr(source, name):
                setattr(target, name, getattr(source, name))


def has_checkpoint_policy(module: fx.GraphModule) -> bool:
    """Return whether a module is the body of a `checkpoint` that was given a `context_fn`."""
    return "_checkpoint_context_fn" in module.meta


def source_name(captured_placeholder: fx.Node) -> str:
    """Return the expression by which the frame reaches an input of the captured graph."""
    source = getattr(captured_placeholder, "_dynamo_source", None)
    return captured_placeholder.name if source is None else source.name


def is_weight(captured_placeholder: fx.Node, value: Any) -> bool:
    """Return whether an input of the captured graph is a parameter or a buffer."""
    static = captured_placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value, torch.nn.Parameter) or (isinstance(value, torch.Tensor) and bool(static))
