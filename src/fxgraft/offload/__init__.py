"""Running what a delegate supports on it, and the rest in PyTorch."""

from fxgraft.offload.block import Block, Delegate, Reason, coverage
from fxgraft.offload.options import Offload, OffloadError

__all__ = ["Block", "Delegate", "Offload", "OffloadError", "Reason", "coverage"]
