"""Questions about a graph that have the same answer whether a call is direct or wrapped."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeAlias, overload

from torch.fx import Graph, GraphModule, Node

from fxgraft._torch import operators, wrappers
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import captured
from fxgraft.graph.names import OpName, OpSet, called_op, op_name
from fxgraft.graph.values import value_of

Nodes: TypeAlias = Graph | GraphModule | Iterable[Node]
Ops: TypeAlias = OpName | OpSet | Iterable[OpName]


def is_call(node: object, op: Ops, *, wrapped: bool | None = None) -> bool:
    """Return whether `node` calls `op`. `wrapped` narrows that to calls inside a wrapper, or to direct ones.

    >>> fg.graph.is_call(torch.fx.Graph().call_function(torch.sin), "aten::sin")
    True
    """
    return any(_calls([node] if isinstance(node, Node) else [], _op_set(op), wrapped))


def find_all(graph: Nodes, op: Ops, *, wrapped: bool | None = None) -> list[Node]:
    """Return every call of `op` in `graph`, in order. `wrapped` is as for `is_call`.

    >>> fg.graph.find_all(torch.fx.symbolic_trace(lambda x: x.sin() + 1), ["aten::sin", torch.add])
    [sin, add]
    """
    return list(_calls(graph, _op_set(op), wrapped))


@overload
def find(graph: Nodes, op: Ops, *, wrapped: bool | None = None, required: Literal[True]) -> Node: ...
@overload
def find(graph: Nodes, op: Ops, *, wrapped: bool | None = None, required: bool = False) -> Node | None: ...
def find(graph: Nodes, op: Ops, *, wrapped: bool | None = None, required: bool = False) -> Node | None:
    """Return the first call of `op` in `graph`. With none, return None, or raise `LookupError` if `required`.

    >>> fg.graph.find(torch.fx.symbolic_trace(lambda x: x + 1), "aten::add")
    add
    """
    ops = _op_set(op)
    found = next(_calls(graph, ops, wrapped), None)
    if found is None and required:
        kind = {None: "", True: "wrapped ", False: "direct "}[wrapped]
        raise LookupError(f"The graph has no {kind}call of {' or '.join(ops.names)}")
    return found


@overload
def output(node: Node, index: int | str, *, required: Literal[True]) -> Node: ...
@overload
def output(node: Node, index: int | str, *, required: bool = False) -> Node | None: ...
def output(node: Node, index: int | str, *, required: bool = False) -> Node | None:
    """Return the `getitem` that reads result `index`. With none, return None, or raise `LookupError` if `required`.

    The name of a written argument (`"out"`, or `"outs[1]"` in a list) gives its value after the write. Where the
    argument is a `View`, that is the new value of its whole base. A direct call leaves it in the argument itself.

    >>> fg.graph.output(fg.graph.find(torch.fx.symbolic_trace(lambda x: x.sort()[0]), torch.sort), 0)
    getitem
    """
    found = _after_write(node, index) if isinstance(index, str) else _getitem(node, index)
    if found is None and required:
        raise LookupError(f"Nothing reads output {index!r} of {node.name} ({op_name(node)})")
    return found


def arguments(node: Node) -> dict[str, Any]:
    """Return a call's arguments by schema name, with defaults filled in.

    A written argument that `auto_functionalized_v2` holds as part of a larger tensor comes back as a `View`.

    >>> fg.graph.arguments(fg.graph.find(torch.fx.symbolic_trace(lambda x: x + 2), torch.add))
    {'self': x, 'other': 2, 'alpha': 1}
    """
    op = called_op(node)
    if isinstance(op, OpOverload):
        args, kwargs = (node.args, node.kwargs) if op is node.target else wrappers.inner_call(node)
        bound = operators.bind(op, args, kwargs)
    else:
        _, bound = captured.resolve(node) if node.op in ("call_function", "call_method") else (None, None)
    if bound is None:
        raise ValueError(f"The arguments of {node.name} ({op_name(node)}) fit no schema that would name them")
    return bound


def only_user(node: Node) -> Node:
    """Return the one node that uses `node`. Raise `LookupError` if there are none or several.

    >>> fg.graph.only_user(fg.graph.find(torch.fx.symbolic_trace(lambda x: x.sin() + 1), torch.sin))
    add
    """
    if len(node.users) != 1:
        raise LookupError(f"{node.name} has {len(node.users)} users, not one: {[user.name for user in node.users]}")
    return next(iter(node.users))


def _op_set(op: Ops) -> OpSet:
    return op if isinstance(op, OpSet) else OpSet(op)


def _calls(graph: Nodes, ops: OpSet, wrapped: bool | None) -> Iterator[Node]:
    if isinstance(graph, GraphModule):
        graph = graph.graph
    for node in graph.nodes if isinstance(graph, Graph) else graph:
        if ops.matches(node) and wrapped in (None, wrappers.wrapped_op(node) is not None):
            yield node


def _getitem(node: Node, index: int) -> Node | None:
    value = value_of(node)
    spellings = [index]
    if isinstance(value, (list, tuple)) and -len(value) <= index < len(value):
        spellings = [index % len(value), index % len(value) - len(value)]
    items = (user for user in node.users if user.target is operator.getitem and user.args[0] is node)
    return next((item for item in items if item.args[1] in spellings), None)


def _after_write(node: Node, text: str) -> Node | None:
    indexed = re.fullmatch(r"(\w+)\[(\d+)\]", text)
    name, element = (indexed[1], int(indexed[2])) if indexed else (text, None)
    op = called_op(node)
    if not isinstance(op, OpOverload):
        op, _ = captured.resolve(node)
    written = [] if op is None else [argument.name for argument in operators.written_arguments(op)]
    if name not in written:
        raise ValueError(f"{op_name(node)} does not write {name!r}; it writes {', '.join(written) or 'nothing'}")
    if not wrappers.has_functional_writes(node):
        argument = arguments(node)[name]
        return argument if element is None else argument[element]
    path = wrappers.written_path(node, name, element)
    return None if path is None else item_at(node, path)


def item_at(node: Node | None, path: Iterable[int]) -> Node | None:
    """Return the `getitem` that a path of indices leads to from a node, if there is one."""
    for index in path:
        node = node and _getitem(node, index)
    return node
