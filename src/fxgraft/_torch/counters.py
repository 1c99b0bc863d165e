"""The counter by which autograd notices that a tensor was written."""

from __future__ import annotations

import torch


def version_of(tensor: torch.Tensor) -> int | None:
    """Return a tensor's version counter, or None for one made in inference mode, which keeps none."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int | None) -> None:
    if version is not None and version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()
