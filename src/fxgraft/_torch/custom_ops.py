"""The Python code that tracing runs for an op that is not torch's own."""

from __future__ import annotations

from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from fxgraft._torch.operators import OpOverload, packet_name

NAMESPACES = (torch._ops._Ops, torch._ops._OpNamespace)


def tracing_code(op: OpOverload) -> list[Any] | None:
    """The op's fake; None if the op is a composite, whose code torch does not show."""
    if op._can_decompose():
        return None
    definition = custom_ops.OPDEFS.get(packet_name(op))
    if definition is not None:
        return [definition._abstract_fn]
    kernel = simple_registry.singleton.find(op.name()).fake_impl.kernel
    return [kernel and kernel.func]
