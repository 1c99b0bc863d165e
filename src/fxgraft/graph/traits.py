"""The one table of what each op is: torch's own or custom, a view and of which kind, in place, or ordered.

These are facts about ops. `effects` applies them to nodes.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from fxgraft._torch import operators, wrappers
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import rng

aten = torch.ops.aten

# These are defined in `_torch/`, whose dispatch modes ask them too.
TORCH_NAMESPACES, is_custom, is_random = operators.TORCH_NAMESPACES, operators.is_custom, rng.is_random

IDENTITIES = frozenset({aten.alias.default, aten.detach.default})
STRICT_RESHAPES = frozenset({aten.view.default, aten._unsafe_view.default})
"""The reshapes that never copy, and so depend on their input's strides."""
SQUEEZES = frozenset({aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims})
RESHAPES = IDENTITIES | STRICT_RESHAPES | SQUEEZES | {aten.reshape.default}
"""The views that keep every element, in order."""
PERMUTES = frozenset({aten.t.default, aten.transpose.int, aten.permute.default})
SPLITS = frozenset({aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int, aten.unsafe_split.Tensor})
REINDEXING_VIEWS = RESHAPES | PERMUTES | {aten.slice.Tensor, aten.select.int, aten.expand.default}
"""The views of one result that `layout` can follow."""
OFTEN_IDLE_VIEWS = IDENTITIES | STRICT_RESHAPES | {aten.expand.default, aten.slice.Tensor}
OFTEN_IDLE_VIEWS |= {aten.to.dtype, aten.contiguous.default}
"""The views that lowering leaves in a graph even where they change nothing."""
SCATTERED_VIEW: dict[Any, OpOverload] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
"""For each functional write to a view, that view."""
SIZE_QUERIES = frozenset(
    {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default}
)
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
"""The ops that return views though their schemas do not say so."""
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor")


def is_aten(op: Any) -> bool:
    return getattr(op, "namespace", None) == "aten"


@functools.cache
def is_view(op: OpOverload) -> bool:
    """Return whether `op` only looks at an argument's storage, with no mutation or effect."""
    return aliased_argument(op) is not None and not operators.schema_of(op).is_mutable and not is_ordered(op)


@functools.cache
def aliased_argument(op: OpOverload) -> int | None:
    """Return the position of the argument whose storage the op's results share."""
    if op in _UNDECLARED_VIEWS or op.name() == "_c10d_functional::wait_tensor":
        return 0
    schema = operators.schema_of(op)
    for returned in filter(None, (result.alias_info for result in schema.returns)):
        for position, argument in enumerate(schema.arguments):
            if (given := argument.alias_info) and (not returned.before_set or given.before_set & returned.before_set):
                return position
    return None


@functools.cache
def in_place_variant(op: OpOverload) -> OpOverload | None:
    """Return the ATen op that writes into its first argument what `op` returns."""
    packet = operators.find_packet(f"{operators.packet_name(op)}_") if is_aten(op) else None
    variant = getattr(packet, operators.overload_name(op), None)
    if variant is None or torch.Tag.inplace_view in variant.tags or is_random(op) or aliased_argument(op) is not None:
        return None
    schemas = operators.schema_of(op), operators.schema_of(variant)
    parameters = [[(argument.name, argument.type) for argument in schema.arguments] for schema in schemas]
    return variant if parameters[0] == parameters[1] and not schemas[0].is_mutable else None


def can_be_preserved(op: OpOverload) -> bool:
    """Return whether `op` is a composite that returns new tensors and nothing else, so that it can stand in a graph."""
    schema = operators.schema_of(op)
    return (
        operators.is_composite(op)
        and all(argument.alias_info is None for argument in schema.arguments)
        and torch.Tag.maybe_aliasing_or_mutating not in op.tags
        and bool(schema.returns)
        and all(str(result.type) in ("Tensor", "List[Tensor]") for result in schema.returns)
    )


def is_ordered(op: Any) -> bool:
    """Return whether `op` is a collective or has a declared effect. Such calls keep their order among themselves."""
    return op is wrappers.with_effects or is_collective(op)


def is_collective(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace in _COLLECTIVES
