"""Pickling compiled graphs and the code around them."""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import pickle
import re
import types
from typing import Any

import torch

from fxgraft.cache.fingerprint import Unkeyable, reached
from fxgraft.cache.libraries import is_versioned
from fxgraft.compilers.inductor.builds import BuiltPiece
from fxgraft.compilers.inductor.cached_piece import CachedPiece
from fxgraft.graph.codegen import PythonCode
from fxgraft.ops.prepare import Prepare


def dumps(value: Any, passes: object = None) -> tuple[bytes, set[str]]:
    """Return the pickle, and the names of the ops that the graphs in it call, or raise `Unkeyable`.

    An `fg.prepare` function that the `passes` reach is stored as its place among those, so it may be a local one.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, passes)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise Unkeyable(f"the compiled code cannot be stored ({error})") from error
    return file.getvalue(), pickler.ops


def loads(data: bytes, passes: object = None) -> Any:
    return _Unpickler(io.BytesIO(data), passes).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, passes: object) -> None:
        super().__init__(file)
        self._marked = functools.cache(lambda: reached(passes, Prepare))

    def persistent_load(self, place: int) -> Prepare:
        return self._marked()[place]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, passes: object) -> None:
        super().__init__(file)
        self.ops: set[str] = set()
        self._marked = functools.cache(lambda: reached(passes, Prepare))

    def persistent_id(self, value: Any) -> int | None:
        is_users = type(value) is Prepare and not is_versioned(value.__module__)
        return self._marked().index(value) if is_users and value in self._marked() else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, PythonCode):
            self.ops.update(value.ops)
        elif isinstance(value, (BuiltPiece, CachedPiece)):
            self.ops.update(map("::".join, re.findall(r"\btorch\.ops\.(\w+)\.(\w+)\.\w+\(", value.source)))
        elif isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
            raise Unkeyable(f"the compiled code holds a {type(value).__name__}")
        return NotImplemented


def _code(bare: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants)
