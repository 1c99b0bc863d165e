"""Queries on FX graphs, captured or lowered, that take an op's name in any spelling."""

from fxgraft._torch.wrappers import View
from fxgraft.graph.names import OpSet, called_op, op_name
from fxgraft.graph.queries import arguments, find, find_all, is_call, only_user, output

__all__ = [
    "OpSet",
    "View",
    "arguments",
    "called_op",
    "find",
    "find_all",
    "is_call",
    "only_user",
    "op_name",
    "output",
]
