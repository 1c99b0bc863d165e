"""Computing symbolic sizes from a graph's inputs, so that asking for a size ties no two nodes together."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import edit
from fxgraft.graph.values import value_of

_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
}
_UNARY: dict[str, Callable[..., Any]] = {
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}


class Sizes:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, fx.Node] = {}
        self._dims: dict[Any, tuple[fx.Node, int]] = {}
        placeholders = graph.find_nodes(op="placeholder")
        self._last = placeholders[-1] if placeholders else None
        for node in placeholders:
            value = value_of(node)
            if isinstance(value, fakes.SYMBOLIC) and fakes.symbols_in(value):
                self._nodes.setdefault(fakes.to_sympy(value), node)
            elif isinstance(value, torch.Tensor) and fakes.symbols_in(value):
                for dim, size in enumerate(value.shape):
                    self._dims.setdefault(fakes.to_sympy(size), (node, dim))

    def forget_erased(self) -> None:
        """Forget the nodes that were erased. Call this after dead code is removed."""
        alive = set(self._graph.nodes) if self._nodes else set()
        self._nodes = {expression: node for expression, node in self._nodes.items() if node in alive}
        self._last = max([*self._nodes.values(), *self._graph.find_nodes(op="placeholder")[-1:]], default=None)

    def knows(self, value: Any) -> bool:
        """Return whether a number, or the layout of some tensors, follows from the inputs' sizes."""
        if not fakes.symbols_in(value):
            return True
        if isinstance(value, torch.Tensor):
            value = [*value.shape, *value.stride(), value.storage_offset()]
        return all(map(self.knows, value)) if isinstance(value, list | tuple) else self._knows(fakes.to_sympy(value))

    def _knows(self, expression: Any) -> bool:
        if expression in self._nodes or expression in self._dims or expression.is_Integer or expression.is_Float:
            return True
        name = type(expression).__name__
        return (name in _FOLDS or name in _UNARY) and all(map(self._knows, expression.args))

    def node(self, number: Any) -> Any:
        """Return a node that gives a known number, added right after the inputs; or the number, if it is fixed."""
        return self._node(fakes.to_sympy(number))

    def _node(self, expression: Any) -> Any:
        if not isinstance(expression, sympy.Basic):
            return expression
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._nodes:
            self._nodes[expression] = self._build(expression)
        return self._nodes[expression]

    def _build(self, expression: Any) -> fx.Node:
        if expression in self._dims:
            return self._call(torch.ops.aten.sym_size.int, *self._dims[expression])
        name, operands = type(expression).__name__, list(map(self._node, expression.args))
        if name in _UNARY:
            return self._call(_UNARY[name], *operands)
        return functools.reduce(functools.partial(self._call, _FOLDS[name]), operands)

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        assert self._last is not None
        with self._graph.inserting_after(self._last):
            self._last = edit.call(self._last, function, *args)
        return self._last
