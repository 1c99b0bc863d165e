"""Real tensors, outside any trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch._guards import tracing

from fxgraft._torch import fakes


@contextmanager
def untraced() -> Iterator[None]:
    """Run ops for real, as a lowered graph does, and let other tracers start afresh with no fake mode of ours."""
    with fakes.real_tensors(), tracing(None), fakes.as_lowered():
        yield
