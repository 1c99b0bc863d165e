"""What each node is to a partitioner, in a lowered graph or a captured one."""

from __future__ import annotations

import enum
import functools
import operator

import torch
from torch import fx

from fxgraft._torch import operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxgraft.graph import captured, effects, rng, traits
from fxgraft.graph.traits import SIZE_QUERIES
from fxgraft.graph.values import attribute, is_number, value_of

aten = torch.ops.aten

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
    if op in SIZE_QUERIES:
        return Kind.SIZE
    if op.namespace == "aten" and not schema.returns:
        return Kind.CHECK
    return Kind.VIEW if traits.aliased_argument(op) is not None and not traits.is_ordered(op) else Kind.COMPUTE


def is_declared(node: fx.Node, kind: Kind) -> bool:
    """Whether schemas tell all that the node aliases and writes."""
    if isinstance(node.target, OpOverload):
        return _is_declared(node.target)
    return kind not in (Kind.COMPUTE, Kind.WRITE) or (kind is Kind.COMPUTE and _is_higher_order(node))


@functools.cache
def _is_declared(op: OpOverload) -> bool:
    return torch.Tag.maybe_aliasing_or_mutating not in op.tags and torch.Tag.inplace_view not in op.tags


def is_store(node: fx.Node) -> bool:
    """Whether a write only puts values in their place, as a write to a KV cache does."""
    op = node.target
    return isinstance(op, OpOverload) and op.namespace == "aten" and op.name().startswith(_STORES, len("aten::"))


def counts_as_compute(node: fx.Node, kind: Kind) -> bool:
    if kind is not Kind.COMPUTE:
        return kind is Kind.WRITE and node.target is not aten.copy_.default
    if isinstance(node.target, OpOverload):
        return True
    overloads = _overloads(node)
    is_view = bool(overloads) and all(_kind_of_op(each) is Kind.VIEW for each in overloads)
    return not is_view and node.target not in (getattr, operator.getitem, "size", "dim", "numel")


def has_effect(node: fx.Node) -> bool:
    """For a call that computes. In a process group, any custom op may hold a collective."""
    if isinstance(node.target, OpOverload) and _is_plain_function(node.target):
        return False
    if isinstance(node.target, (OpOverload, HigherOrderOperator)):
        return effects.has_effect(node) or (effects.is_custom(node) and effects.has_other_ranks())
    if node.op == "call_module":
        module = attribute(node)
        return module.training and ("Dropout" in type(module).__name__ or any(True for _ in module.buffers()))
    return any(map(rng.is_random, _overloads(node)))


@functools.cache
def _is_plain_function(op: OpOverload) -> bool:
    return op.namespace == "aten" and torch.Tag.core in op.tags and not rng.is_random(op)


def _is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def _overloads(node: fx.Node) -> list[OpOverload]:
    """Those of the op behind a captured call."""
    name = captured.packet_called(node) if node.op != "call_module" else None
    packet = None if name is None else operators.find_packet(name)
    return operators.overloads_of(packet) if isinstance(packet, OpOverloadPacket) else []


def _writes(node: fx.Node) -> bool:
    """Whether a call with no schema may write, or change a mode."""
    if node.op == "call_module":
        return getattr(attribute(node), "inplace", False) is True or not node.users
    if _is_higher_order(node):
        return "mutation" in node.target.name()  # type: ignore[union-attr]
    name = captured.packet_called(node)
    if name is not None:
        return name.endswith("_") or node.kwargs.get("out") is not None
    return node.target is operator.setitem or node.is_impure() or not node.users


def _is_tuple(source: object) -> bool:
    if not isinstance(source, fx.Node) or source.op in ("placeholder", "get_attr"):
        return False
    if (value := value_of(source)) is not None:
        return isinstance(value, (tuple, list))
    overloads = [source.target] if isinstance(source.target, OpOverload) else _overloads(source)
    if not overloads:
        return source.target is not getattr and all(user.target is operator.getitem for user in source.users)
    results = [operators.schema_of(each).returns for each in overloads]
    return any(len(each) > 1 or any(map(operators.is_list, each)) for each in results)
