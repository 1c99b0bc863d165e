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

from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.compilers.inductor.builds import BuiltPiece
from fxgraft.graph.codegen import PythonCode


def dumps(value: Any) -> tuple[bytes, set[str]]:
    """Return the pickle, and the names of the ops that the graphs in it call, or raise `Unkeyable`."""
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
        if isinstance(value, PythonCode):
            self.ops.update(value.ops)
        elif isinstance(value, BuiltPiece):
            self.ops.update(map("::".join, re.findall(r"\btorch\.ops\.(\w+)\.(\w+)\.\w+\(", value.source)))
        elif isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
            raise Unkeyable(f"the compiled code holds a {type(value).__name__}")
        return NotImplemented


def _code(bare: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants)
