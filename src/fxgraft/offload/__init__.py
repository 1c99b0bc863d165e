"""Running what a delegate supports on it, and the rest in PyTorch."""

from fxgraft.observer import Block, Delegate, Reason
from fxgraft.offload.options import Offload, OffloadError, coverage

__all__ = ["Block", "Delegate", "Offload", "OffloadError", "Reason", "coverage"]
