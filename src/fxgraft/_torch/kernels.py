"""Kernels that torch has but does not expose."""

import torch


def has_onednn_linear(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Run `F.linear` by oneDNN, on plain weights. Inductor takes the op itself only with frozen ones."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
