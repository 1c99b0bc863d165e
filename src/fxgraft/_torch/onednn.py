"""The kernels of oneDNN's that torch has but does not expose. Inductor takes them only with frozen weights."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.mkldnn


def supports(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _ops._is_mkldnn_bf16_supported())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `F.linear` on a plain or a packed weight."""
    return _ops._linear_pointwise.default(x, weight, bias, "none", [], "")


def pack_linear_weight(weight: Tensor, rows: int) -> Tensor:
    return _ops._reorder_linear_weight(weight, rows)


def convolution(x: Tensor, packed: Tensor, bias: Tensor, geometry: Any) -> Tensor:
    """Run a convolution whose `geometry` is its padding, stride, dilation and groups.

    No activation is fused, since oneDNN's ReLU turns NaN into 0.
    """
    return _ops._convolution_pointwise.default(x, packed, bias, *geometry, "none", [], "")


def pack_conv_weight(weight: Tensor, geometry: Any, input_shape: Any) -> Tensor:
    return _ops._reorder_convolution_weight(weight, *geometry, input_shape)
