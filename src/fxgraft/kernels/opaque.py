"""Passing a weight in oneDNN's own layout through a graph, which takes only dense tensors."""

from __future__ import annotations

import torch
from torch import Tensor


def handle_for(packed: Tensor) -> Tensor:
    """Return a dense tensor that carries `packed`."""
    handle = empty_handle()
    vars(handle)["packed"] = packed
    return handle


def empty_handle(*_: object) -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def packed_in(handle: Tensor) -> Tensor:
    return vars(handle)["packed"]
