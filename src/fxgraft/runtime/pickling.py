"""Pickling compiled graphs and the code around them."""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
import re
import types
from typing import Any

import torch
from torch import fx

from fxgraft._torch import operators
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.code_digest import names_in
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.compilers.inductor.builds import BuiltPiece
from fxgraft.graph.values import attribute


def dumps(value: Any) -> tuple[bytes, set[str]]:
    """The bytes, and the names of the ops that the graphs among them call. Raises `Unkeyable`."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise Unkeyable(f"the compiled code cannot be stored ({error})") from error
    return file.getvalue(), pickler.ops


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.ops: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, fx.GraphModule):
            return self._graph(value.__func__, value.__self__)
        if isinstance(value, BuiltPiece):
            self.ops.update(map("::".join, re.findall(r"\btorch\.ops\.(\w+)\.(\w+)\.\w+\(", value.source)))
        elif isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
            raise Unkeyable(f"the compiled code holds a {type(value).__name__}")
        return NotImplemented

    def _graph(self, forward: Any, module: fx.GraphModule) -> Any:
        nodes = module.graph.nodes
        self.ops.update(operators.packet_name(node.target) for node in nodes if isinstance(node.target, OpOverload))
        constants = {str(node.target): attribute(node) for node in nodes if node.op in ("get_attr", "call_module")}
        names = set(names_in(forward.__code__))
        scope = {name: each for name, each in forward.__globals__.items() if name in names}
        return _forward, (forward.__code__, scope, constants)


def _code(bare: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants)


def _forward(code: types.CodeType, scope: dict[str, Any], constants: dict[str, Any]) -> Any:
    return types.MethodType(types.FunctionType(code, scope), types.SimpleNamespace(**constants))
