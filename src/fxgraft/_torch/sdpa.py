"""Torch's choice among the backends of `scaled_dot_product_attention`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import attention

Backends = tuple[str, ...]
"""The names of the backends that are enabled, in order of priority."""

PUBLIC = torch.ops.aten.scaled_dot_product_attention.default

SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default
"""The math backend's softmax, which gives zeros for a row of `-inf`."""


def enabled_backends() -> Backends:
    return tuple(backend.name for backend in attention._cur_sdpa_kernel_backends(with_priority=True))


def only(backends: Backends) -> AbstractContextManager[Any]:
    """Enable just these backends, in this order, for a `with` block."""
    return attention.sdpa_kernel([getattr(attention.SDPBackend, name) for name in backends], set_priority=True)
