"""Every way to name an op, reduced to one test on a node."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from torch.fx import Node

from fxgraft._torch import operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxgraft._torch.wrappers import wrapped_op
from fxgraft.graph import captured

OpName: TypeAlias = str | Callable[..., Any]


class OpSet:
    """An `OpSet` resolves `ops`, one name or several in any spelling, once for a pass that tests many nodes.

    Dispatcher ops are held by name, so a set still finds an op that was registered again.

    >>> fg.graph.OpSet(["aten.add.Tensor", torch.ops.aten.mul]).names
    ('aten::add.Tensor', 'aten::mul')
    """

    def __init__(self, ops: OpName | OpSet | Iterable[OpName | OpSet] = ()) -> None:
        self._packets: set[str] = set()
        self._exact: dict[str, set[str]] = {}
        self._targets: list[Any] = []
        for op in [ops] if isinstance(ops, (str, OpSet)) or callable(ops) or not isinstance(ops, Iterable) else ops:
            self._add(op)

    def matches(self, node: Node) -> bool:
        """Return whether the node calls one of the ops, directly or inside a wrapper."""
        if node.op != "call_function" and node.op != "call_method":
            return False
        target = called_op(node)
        if self._targets and any(known is target or known == node.target for known in self._targets):
            return True
        if isinstance(target, OpOverload):
            name = operators.packet_name(target)
            return name in self._packets or operators.overload_name(target) in self._exact.get(name, ())
        packet = captured.packet_called(node)
        if packet not in self._exact or packet in self._packets:
            return packet in self._packets
        overload, _ = captured.resolve(node)
        return overload is not None and operators.overload_name(overload) in self._exact[packet]

    @property
    def overloads(self) -> frozenset[OpOverload]:
        """Return every overload that the names mean."""
        return frozenset(
            op
            for name in self._packets | self._exact.keys()
            for op in operators.overloads_of(name)
            if name in self._packets or operators.overload_name(op) in self._exact[name]
        )

    @property
    def names(self) -> tuple[str, ...]:
        """Return the ops' names, sorted; the same in every process."""
        exact = (f"{name}.{overload}" for name, overloads in self._exact.items() for overload in overloads)
        return tuple(sorted({*self._packets, *exact, *map(op_name, self._targets)}))

    def __bool__(self) -> bool:
        return bool(self._packets or self._exact or self._targets)

    def __repr__(self) -> str:
        return f"OpSet({list(self.names)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> OpSet:
        return self

    def _add(self, name: object) -> None:
        if isinstance(name, OpSet):
            self._packets |= name._packets
            self._targets += name._targets
            for packet, overloads in name._exact.items():
                self._exact.setdefault(packet, set()).update(overloads)
            return
        op = _parse(name) if isinstance(name, str) else _unboxed(name)
        if isinstance(op, OpOverload):
            self._exact.setdefault(operators.packet_name(op), set()).add(operators.overload_name(op))
        elif isinstance(op, OpOverloadPacket):
            self._packets.add(operators.packet_name(op))
        elif not callable(op):
            raise TypeError(f"{name!r} does not name an op: give a string such as 'aten::add', an op or a function")
        else:
            self._targets.append(op)
            if aten := captured.aten_name(op):
                self._packets.add(aten)
        if op is not name and callable(name):  # torch.fx.symbolic_trace may keep the handle itself as the target.
            self._targets.append(name)


def called_op(node: Node) -> Any:
    """Return what a node calls: its target, or the op inside its wrapper.

    >>> fg.graph.called_op(torch.fx.Graph().call_function(torch.sin)) is torch.sin
    True
    """
    inner = wrapped_op(node)
    return node.target if inner is None else inner


def op_name(op: Node | OpName) -> str:
    """Return a name for messages, for an op or a node that calls one. A wrapped call gives the op inside.

    >>> fg.graph.op_name(torch.ops.aten.add.Tensor)
    'aten::add.Tensor'
    """
    if isinstance(op, Node):
        if op.op not in ("call_function", "call_method"):
            return str(op.target)
        target = called_op(op)
        return (None if isinstance(target, OpOverload) else captured.packet_called(op)) or op_name(target)
    op = _unboxed(op)
    if isinstance(op, str):
        return op
    if isinstance(op, OpOverload):
        return op.name()
    if isinstance(op, OpOverloadPacket):
        return operators.packet_name(op)
    if isinstance(op, HigherOrderOperator):
        return f"higher_order::{op.name()}"
    if aten := captured.aten_name(op):
        return aten
    module, name = getattr(op, "__module__", None), getattr(op, "__qualname__", type(op).__name__)
    return f"{module.lstrip('_')}.{name}" if module else name


def _unboxed(op: Any) -> Any:
    """Return the overload behind an `fg.op` or a `custom_op`; anything else as it is."""
    if isinstance(op, (str, OpOverload, OpOverloadPacket, HigherOrderOperator)):
        return op
    overload = operators.custom_op_overload(op) or getattr(op, "overload", None)
    return overload if isinstance(overload, OpOverload) else op


def _parse(text: str) -> Any:
    namespace, _, rest = text.removeprefix("torch.ops.").replace("::", ".").partition(".")
    base, _, overload = rest.partition(".")
    packet = operators.find_packet(f"{namespace}::{base}")
    if packet is not None and not overload:
        return packet
    if isinstance(packet, OpOverloadPacket):
        if overload in packet.overloads():
            return getattr(packet, overload)
        known = [overload.name() for overload in operators.overloads_of(packet)]
    else:
        known = sorted({name.partition(".")[0] for name in operators.all_op_names()})
    nearest = [name for name in known if name.partition("::")[2] == (base or namespace)]
    nearest += difflib.get_close_matches(f"{namespace}::{rest}" if rest else f"aten::{namespace}", known, cutoff=0.5)
    hint = f" The nearest names are {', '.join(dict.fromkeys(nearest))}." if nearest else ""
    raise ValueError(f"No op is named {text!r}.{hint} A custom op must be registered before it is named.")
