"""What a failed capture of a CUDA graph leaves behind in torch."""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Tell the allocator that a capture into `pool` is over. Torch does not if CUDA has refused the capture."""
    with contextlib.suppress(RuntimeError):  # It was told already.
        torch._C._cuda_endAllocateToPool(device.index, pool)
