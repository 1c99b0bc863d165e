"""Backward formulas of custom ops, and what the nodes of an autograd graph stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._library import autograd, custom_ops

from fxgraft._torch.operators import OpOverload, overload_name, packet_name

_TORCH_FUNCTIONS = ("torch._higher_order_ops.", "torch.distributed.")


def formula_kernel(op: OpOverload, backward: Any, setup_context: Any) -> Callable[..., Any]:
    """Return the autograd kernel that `torch.library.register_autograd` would register. It takes a key set first."""
    return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))


def is_graph_retained() -> bool:
    """Return False only within a backward pass that frees what was saved."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def function_of(node: Any) -> Any:
    """Return the `autograd.Function` whose call an autograd node records, if it is one that is written in Python."""
    return getattr(node, "_forward_cls", None)


def is_custom(node: Any) -> bool:
    """Return whether an autograd node runs a formula that is not torch's own, in Python or in C++."""
    if (function := function_of(node)) is None:
        return "CppNode" in node.name()
    return not function.__module__.startswith(_TORCH_FUNCTIONS) and "For__c10d" not in function.__name__


def stands_for_no_formula(node: Any) -> bool:
    """Return whether an autograd node is what torch records for an op that has no backward formula."""
    ops = (op._opoverload for op in custom_ops.OPDEFS.values() if op._backward_fn is None)
    names = (f"GeneratedBackwardFor_{packet_name(op).replace('::', '_')}_{overload_name(op)}Backward" for op in ops)
    return "NotImplemented" in node.name() or (function_of(node) is not None and node.name() in names)
