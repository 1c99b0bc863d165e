"""The ops that a public op goes by once it is lowered."""

from __future__ import annotations

from fxgraft._torch import operators
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import OpSet
from fxgraft.lower import attention

_FORMS = (
    "native_{}",
    "_{}",
    "_fused_{}",
    "_native_{}_legit",
    "_native_{}_legit_no_training",
    "_native_{}_legit_functional",
)


def with_lowered_variants(ops: OpSet) -> OpSet:
    """The ops, and their lowered selves: `native_layer_norm` for `layer_norm`, `_softmax` for `softmax`."""
    overloads = ops.overloads
    names = {operators.packet_name(op).removeprefix("aten::") for op in overloads if op.namespace == "aten"}
    packets = (operators.find_packet(f"aten::{form.format(name)}") for name in names for form in _FORMS)
    fused: list[OpOverload] = list(attention.DECOMPOSITIONS) if attention.PUBLIC in overloads else []
    return OpSet([ops, *fused, *(each for each in packets if each is not None)])
