"""Expressions such as `cache.layers[self.layer_idx].keys`, which are traced as one indexed call.

They are recognised in the bytecode before any of it runs, so the layer never holds the list or the dict itself.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch._dynamo import variables

_IDLE = ("PRECALL", "NOP")
_LONGEST = 6


def item(owner: Any, name: str, index: int) -> Any:
    return getattr(owner, name)[index]


def attribute_of_item(owner: Any, name: str, index: int, attribute: str) -> Any:
    return getattr(getattr(owner, name)[index], attribute)


def item_or_none(owner: Any, name: str, index: int) -> Any:
    return getattr(owner, name).get(index)


def set_item(owner: Any, name: str, index: int, value: Any) -> None:
    getattr(owner, name)[index] = value


STAND_INS = (item, attribute_of_item, item_or_none, set_item)


@dataclass(frozen=True)
class Subscript:
    """Holds one such expression, whose object is on top of the stack."""

    function: Any
    name: str
    index_steps: Sequence[Any]
    last: Any
    """Its last instruction."""

    @staticmethod
    def at(tx: Any, load: Any) -> Subscript | None:
        """Return the expression that begins with the instruction `load`, if it is of a known form."""
        ahead = tx.instructions[tx.instruction_pointer : tx.instruction_pointer + _LONGEST]
        ahead = [step for step in ahead if step.opname not in _IDLE]
        is_get = bool(ahead) and _loads_method(ahead[0]) and ahead[0].argval == "get"
        index_steps, rest = ahead[is_get:][:2], ahead[is_get:][2:]
        if not rest or _loads_method(load) or not _read_an_integer(tx, *index_steps):
            return None
        if is_get:
            is_called = rest[0].opname in ("CALL", "CALL_METHOD") and rest[0].arg == 1
            return Subscript(item_or_none, load.argval, index_steps, rest[0]) if is_called else None
        if rest[0].opname == "STORE_SUBSCR":
            return Subscript(set_item, load.argval, index_steps, rest[0])
        if rest[0].opname != "BINARY_SUBSCR":
            return None
        if len(rest) > 1 and _loads_value(rest[1]):
            return Subscript(attribute_of_item, load.argval, index_steps, rest[1])
        return Subscript(item, load.argval, index_steps, rest[0])

    def index(self, tx: Any) -> Any:
        for step in self.index_steps:
            tx.dispatch_table[step.opcode](tx, step)
        return tx.pop()

    def as_call(self, tx: Any, index: Any) -> tuple[Any, list[Any]]:
        """Take the operands off the stack, and return a function and arguments that do what the instructions would."""
        constant = variables.ConstantVariable.create
        args = [tx.pop(), constant(self.name), index]
        if self.function is set_item:
            args.append(tx.pop())
        elif self.function is attribute_of_item:
            args.append(constant(self.last.argval))
        return variables.UserFunctionVariable(self.function), args

    def go_on(self, tx: Any, result: Any) -> None:
        if self.function is not set_item:
            tx.push(result)
        tx.instruction_pointer = tx.indexof[self.last] + 1


def _loads_method(step: Any) -> bool:
    is_flagged = step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12) and bool(step.arg & 1)
    return is_flagged or step.opname == "LOAD_METHOD"


def _loads_value(step: Any) -> bool:
    return step.opname == "LOAD_ATTR" and not _loads_method(step)


def _read_an_integer(tx: Any, first: Any, second: Any) -> bool:
    """Return whether two instructions read a module's plain integer, which has no effect however often it is done."""
    if first.opname != "LOAD_FAST" or not _loads_value(second) or first.argval not in tx.symbolic_locals:
        return False
    module = vars(tx.symbolic_locals[first.argval].unwrap()).get("value")
    return isinstance(module, nn.Module) and type(vars(module).get(second.argval)) is int
