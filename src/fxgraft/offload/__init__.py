"""Running what a delegate supports on it, and the rest in PyTorch."""

from fxgraft.offload.options import Offload, OffloadError, coverage

__all__ = ["Offload", "OffloadError", "coverage"]
