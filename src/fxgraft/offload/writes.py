"""Taking the arithmetic out of a write, so that a delegate can do it: `x.mul_(2)` becomes `x.copy_(x * 2)`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from fxgraft._torch import operators
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import edit, effects
from fxgraft.graph import traits as schemas
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.values import signature, value_of
from fxgraft.offload.kinds import Kind, is_store, kind_of


def separate_arithmetic(graph: fx.Graph, wanted: Callable[[fx.Node], bool]) -> None:
    """`wanted` tells whether a delegate takes the arithmetic. Later calls read its result, not the written tensor."""
    latest: dict[fx.Node, dict[fx.Node, fx.Node]] = {}
    for node in list(graph.nodes):
        kind = kind_of(node)
        if kind is Kind.COMPUTE:
            _read_latest(node, latest)
        elif kind is Kind.WRITE:
            targets = effects.written(node)
            result = _arithmetic(node, latest, wanted)
            for each in targets:
                latest.pop(effects.root(each), None)
            if result is not None:
                _store(node, targets[0], result, latest)


def _read_latest(node: fx.Node, latest: dict[fx.Node, dict[fx.Node, fx.Node]]) -> None:
    if not latest or is_outside(node) or "as_strided" in str(node.target) or effects.viewed(node) is not None:
        return
    for source in node.all_input_nodes:
        if (value := latest.get(effects.root(source), {}).get(source)) is not None:
            node.replace_input_with(source, value)


def _arithmetic(
    write: fx.Node, latest: dict[fx.Node, dict[fx.Node, fx.Node]], wanted: Callable[[fx.Node], bool]
) -> fx.Node | None:
    op = _functional_variant(write.target)
    if op is None or is_store(write) or is_outside(write) or any(value_of(n) is None for n in write.all_input_nodes):
        return None
    with write.graph.inserting_before(write):
        result = edit.call(write, op, *write.args, **write.kwargs)
    _read_latest(result, latest)
    if wanted(result):
        return result
    write.graph.erase_node(result)
    return None


def _store(write: fx.Node, target: fx.Node, result: fx.Node, latest: dict[fx.Node, dict[fx.Node, fx.Node]]) -> None:
    write.replace_all_uses_with(target)
    alike = signature(value_of(result)) == signature(value_of(target))
    if alike and _is_private(target, write):
        target.replace_all_uses_with(result, lambda user: user > write)
        write.graph.erase_node(write)
        return
    write.target, write.args, write.kwargs = torch.ops.aten.copy_.default, (target, result), {}
    if alike:
        latest[effects.root(target)] = {target: result}


def _is_private(target: fx.Node, write: fx.Node) -> bool:
    """Whether the write can be seen only through `target` itself."""
    earlier_aliases = [user for user in target.users if user < write and effects.viewed(user) is target]
    return target.op == "call_function" and effects.viewed(target) is None and not earlier_aliases


def _functional_variant(op: object) -> OpOverload | None:
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    variant = getattr(operators.find_packet(operators.packet_name(op)[:-1]), operators.overload_name(op), None)
    return variant if variant is not None and schemas.in_place_variant(variant) is op else None
