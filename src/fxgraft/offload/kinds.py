"""What each node is to a partitioner, in a lowered graph or a captured one."""

from __future__ import annotations

import enum
import functools
import operator

import torch
from torch import fx

from fxgraft._torch import operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload
from fxgraft.graph import captured, effects, rng, traits
from fxgraft.graph.values import attribute, is_number, value_of

_STORES = ("copy_", "index", "_index", "scatter", "put_", "fill", "zero_", "masked_", "_foreach_copy_", "set_")


class Kind(enum.Enum):
    END = enum.auto()
    """An input or the output."""
    CONSTANT = enum.auto()
    SIZE = enum.auto()
    """Arithmetic on sizes. It runs in Python."""
    VIEW = enum.auto()
    """It belongs to no block, and is made again wherever it is read."""
    ITEM = enum.auto()
    """A `getitem` of a tuple. It goes with the tuple."""
    CHECK = enum.auto()
    """An assertion."""
    WRITE = enum.auto()
    COMPUTE = enum.auto()


def kind_of(node: fx.Node) -> Kind:
    target = node.target
    if node.op in ("placeholder", "output"):
        return Kind.END
    if node.op == "get_attr":
        return Kind.CONSTANT
    if isinstance(target, OpOverload):
        return _kind_of_op(target)
    if target is operator.getitem and _is_tuple(node.args[0]) and isinstance(node.args[1], int):
        return Kind.ITEM
    if is_number(node) and all(map(is_number, node.all_input_nodes)):
        return Kind.SIZE
    return Kind.WRITE if _writes(node) else Kind.COMPUTE


@functools.cache
def _kind_of_op(op: OpOverload) -> Kind:
    schema = operators.schema_of(op)
    if schema.is_mutable:
        return Kind.WRITE
    if op in traits.SIZE_QUERIES:
        return Kind.SIZE
    if traits.is_aten(op) and not schema.returns:
        return Kind.CHECK
    return Kind.VIEW if traits.is_view(op) else Kind.COMPUTE


def is_declared(node: fx.Node, kind: Kind) -> bool:
    """Return whether schemas declare all that the node aliases and mutates."""
    if isinstance(node.target, OpOverload):
        return _is_declared(node.target)
    return isinstance(node.target, HigherOrderOperator) if kind is Kind.COMPUTE else kind is not Kind.WRITE


@functools.cache
def _is_declared(op: OpOverload) -> bool:
    return torch.Tag.maybe_aliasing_or_mutating not in op.tags and torch.Tag.inplace_view not in op.tags


def is_store(node: fx.Node) -> bool:
    """Return whether a mutation only puts values in their place, as a write to a KV cache does."""
    op = node.target
    return isinstance(op, OpOverload) and traits.is_aten(op) and op.name().startswith(_STORES, len("aten::"))


def counts_as_compute(node: fx.Node, kind: Kind) -> bool:
    if kind is not Kind.COMPUTE:
        return kind is Kind.WRITE and node.target is not torch.ops.aten.copy_.default
    if isinstance(node.target, OpOverload):
        return True
    overloads = captured.overloads_called(node)
    is_view = bool(overloads) and all(_kind_of_op(op) is Kind.VIEW for op in overloads)
    return not is_view and node.target not in (getattr, operator.getitem, "size", "dim", "numel")


def has_effect(node: fx.Node) -> bool:
    """Return whether a compute call must keep its order. In a process group, any custom op may hold a collective."""
    if isinstance(node.target, OpOverload) and _is_plain_function(node.target):
        return False
    if isinstance(node.target, (OpOverload, HigherOrderOperator)):
        return effects.has_effect(node) or (effects.is_custom(node) and effects.has_other_ranks())
    if node.op == "call_module":
        module = attribute(node)
        return module.training and ("Dropout" in type(module).__name__ or any(True for _ in module.buffers()))
    return any(map(rng.is_random, captured.overloads_called(node)))


@functools.cache
def _is_plain_function(op: OpOverload) -> bool:
    return traits.is_aten(op) and torch.Tag.core in op.tags and not rng.is_random(op)


def _writes(node: fx.Node) -> bool:
    """Return whether a call with no schema may mutate a tensor or change a mode."""
    if node.op == "call_module":
        return getattr(attribute(node), "inplace", False) is True or not node.users
    if isinstance(node.target, HigherOrderOperator):
        return "mutation" in node.target.name()
    name = captured.packet_called(node)
    if name is not None:
        return name.endswith("_") or node.kwargs.get("out") is not None
    return node.target is operator.setitem or node.is_impure() or not node.users


def _is_tuple(source: object) -> bool:
    if not isinstance(source, fx.Node) or source.op in ("placeholder", "get_attr"):
        return False
    if (value := value_of(source)) is not None:
        return isinstance(value, (tuple, list))
    overloads = captured.overloads_called(source)
    if not overloads:
        return source.target is not getattr and all(user.target is operator.getitem for user in source.users)
    all_results = [operators.schema_of(op).returns for op in overloads]
    return any(len(results) > 1 or any(map(operators.is_list, results)) for results in all_results)
