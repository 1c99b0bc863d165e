"""Real tensors, outside any trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._guards import tracing

from fxgraft._torch import fakes


@contextmanager
def untraced() -> Iterator[None]:
    """Run ops for real, as a lowered graph does, and let other tracers start afresh with no fake mode of ours."""
    with fakes.real_tensors(), tracing(None), torch.no_grad(), torch._C._DisableAutocast():
        yield


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor was written; None for one made in inference mode, which keeps no count."""
    return None if tensor.is_inference() else tensor._version
