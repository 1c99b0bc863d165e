"""Running what a delegate supports on it, and the rest in PyTorch."""

from fxgraft.observer import Block, Delegate, Reason
from fxgraft.offload.block import coverage
from fxgraft.offload.options import Offload, OffloadError

__all__ = ["Block", "Delegate", "Offload", "OffloadError", "Reason", "coverage"]
