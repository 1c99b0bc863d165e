"""When two graphs are the same computation."""

from __future__ import annotations

import functools
import hashlib
import sys
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fxgraft._torch import fakes, operators
from fxgraft._torch.operators import HigherOrderOperator, OpOverload
from fxgraft.graph.meta import FROM_BASE
from fxgraft.graph.values import attribute, mode_of, value_of


class Identity(NamedTuple):
    """Graphs with one `key` differ at most in the names of their nodes and of their `symbols`."""

    key: str
    symbols: tuple[sympy.Symbol, ...]


def identify(module: fx.GraphModule) -> Identity:
    """Return a digest of a graph's ops, constants, wiring, dtypes, devices, sizes, strides and symbols' ranges."""
    writer = _Writer()
    writer.module(module)
    env: Any = mode_of(module.graph).shape_env
    writer.text.extend(str(env.var_to_range.get(symbol)) for symbol in writer.symbols)
    return Identity(hashlib.sha256("\0".join(writer.text).encode()).hexdigest(), tuple(writer.symbols))


def reads_offsets(module: fx.GraphModule) -> bool:
    """Return whether the graph can tell where in their storage its inputs begin."""
    return any(
        not any(FROM_BASE in source.meta for source in (node, *node.all_input_nodes))
        for node in module.graph.nodes
        if "as_strided" in str(node.target) or "storage_offset" in str(node.target)
    )


def tensor_digest(tensor: torch.Tensor) -> str:
    """Return a digest of a real tensor's values."""
    if tensor.is_meta:
        return ""
    with fakes.real_tensors():
        data = tensor.detach().to_dense().cpu().resolve_conj().flatten().contiguous()
        return hashlib.sha256(data.clone().view(torch.uint8).numpy().data if data.numel() else b"").hexdigest()


class _Writer:
    def __init__(self) -> None:
        self.text: list[str] = []
        self.symbols: dict[sympy.Symbol, int] = {}
        self._expressions: dict[Any, str] = {}

    def module(self, module: fx.GraphModule) -> None:
        positions: dict[fx.Node, int] = {}
        offsets = reads_offsets(module)
        for node in module.graph.nodes:
            positions[node] = len(positions)
            value = value_of(node)
            self.text.append(node.op)
            if node.op in ("get_attr", "call_module"):
                self._constant(attribute(node))
            elif node.op != "placeholder":
                self._write(node.target, positions)
            elif offsets and isinstance(value, torch.Tensor):
                self._write(value.storage_offset(), positions)
            self._write((node.args, node.kwargs, None if node.op == "output" else value), positions)

    def _constant(self, value: Any) -> None:
        if isinstance(value, fx.GraphModule):
            self.module(value)
            return
        self._write(value, {})
        if isinstance(value, torch.Tensor):
            self.text.append(str(id(value)) if isinstance(value, fakes.FakeTensor) else tensor_digest(value))

    def _write(self, value: Any, positions: dict[fx.Node, int]) -> None:
        if isinstance(value, fx.Node):
            self.text.append(f"%{positions[value]}")
        elif isinstance(value, (list, tuple, dict, slice)):
            self.text.append(f"{type(value).__name__.removeprefix('immutable_')}(")
            for part in _parts(value):
                self._write(part, positions)
            self.text.append(")")
        elif isinstance(value, torch.Tensor):
            numbers = (*value.shape, "/", *(value.stride() if value.layout == torch.strided else [value.layout]))
            self.text.append(f"{value.dtype} {value.device} {value.is_conj()} {value.is_neg()}")
            self.text.append(" ".join(map(self._number, numbers)))
        elif isinstance(value, fakes.SYMBOLIC):
            self.text.append(self._number(value))
        else:
            self.text.append(constant_name(value))

    def _number(self, number: Any) -> str:
        if type(number) is int:
            return str(number)
        expression = fakes.to_sympy(number)
        if not isinstance(expression, sympy.Basic):
            return str(expression)
        if expression not in self._expressions:
            places = {symbol: self.symbols.setdefault(symbol, len(self.symbols)) for symbol in fakes.symbols_in(number)}
            self._expressions[expression] = _renamed(expression, tuple(places.items()))
        return self._expressions[expression]


@functools.lru_cache(1024)
def _renamed(expression: sympy.Basic, places: tuple[tuple[sympy.Symbol, int], ...]) -> str:
    return str(expression.xreplace({old: sympy.Symbol(f"n{at}", **old.assumptions0) for old, at in places}))


def _parts(value: Any) -> Any:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return value.items() if isinstance(value, dict) else value


def constant_name(value: Any) -> str:
    """Return a name that only equal values share, and that is the same in every process where that is possible."""
    if isinstance(value, OpOverload):
        return f"{operators.schema_of(value)} {value.tags}"
    if isinstance(value, HigherOrderOperator):
        return value.name()
    plain = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
    if value is None or value is Ellipsis or isinstance(value, plain):
        return repr(value)
    home, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if getattr(sys.modules.get(home or ""), name, None) is value:
        return f"{home}.{name}"
    return f"{type(value).__name__} at {id(value)}"
