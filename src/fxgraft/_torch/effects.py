"""What schemas and torch's own lists say about aliasing, effects and modes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._higher_order_ops.effects import with_effects

from fxgraft._torch.operators import OpOverload

aten = torch.ops.aten

UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
"""Ops that return views though their schemas do not say so."""

SET_GRAD_MODE = torch._C._set_grad_enabled
CONTEXTS: dict[Any, Any] = {
    torch.amp._enter_autocast: torch.amp._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode: torch.autograd.grad_mode._exit_inference_mode,
}
"""What opens a `with` block in a captured graph, and what closes it."""

IDLE_CALLS = (torch._C._log_api_usage_once,)
"""Calls in a captured graph that leave nothing in the lowered one."""

_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor")


@functools.cache
def aliased_argument(op: OpOverload) -> int | None:
    """The position of the argument whose storage the op's results share."""
    if op in UNDECLARED_VIEWS or op.name() == "_c10d_functional::wait_tensor":
        return 0
    for result in op._schema.returns:
        if result.alias_info is not None:
            for position, argument in enumerate(op._schema.arguments):
                alias = argument.alias_info
                if alias is not None and (
                    not result.alias_info.before_set or alias.before_set & result.alias_info.before_set
                ):
                    return position
    return None


@functools.cache
def in_place_variant(op: OpOverload) -> OpOverload | None:
    """The ATen op that writes into its first argument what `op` returns."""
    namespace, _, name = op._schema.name.partition("::")
    variant = getattr(getattr(aten, f"{name}_", None), op._overloadname, None) if namespace == "aten" else None
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if variant is None or torch.Tag.inplace_view in variant.tags or is_random or aliased_argument(op) is not None:
        return None
    parameters = [[(each.name, each.type) for each in schema.arguments] for schema in (op._schema, variant._schema)]
    return variant if parameters[0] == parameters[1] and not op._schema.is_mutable else None


def is_dispatched(op: OpOverload) -> bool:
    """False for an overload that only TorchScript has, such as `aten::add.int`."""
    return torch._C._dispatch_has_kernel(op.name())


def is_ordered(op: Any) -> bool:
    """Whether calls of `op` must keep their order among such calls: collectives, and ops with a declared effect."""
    return op is with_effects or is_collective(op)


def is_collective(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace in _COLLECTIVES
