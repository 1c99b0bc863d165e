"""Kernels that torch has but does not expose."""

from __future__ import annotations

from typing import Any

import torch


def onednn_linear(dtype: torch.dtype) -> Any:
    """oneDNN's `(x, weight, bias, "none", [], "")` on plain weights, or None where this build or CPU lacks it."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return None
    supported = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.ops.mkldnn._linear_pointwise.default if supported else None
