"""Running what a delegate supports on it, and the rest in PyTorch."""

from fxgraft.offload.block import Block, Delegate, Reason, coverage

__all__ = ["Block", "Delegate", "Reason", "coverage"]
