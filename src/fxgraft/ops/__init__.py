"""Custom ops from annotated functions, registered straight with the dispatcher."""

from fxgraft.ops.definition import Op, lookup, op
from fxgraft.ops.kernels import Kernel

__all__ = ["Kernel", "Op", "lookup", "op"]
