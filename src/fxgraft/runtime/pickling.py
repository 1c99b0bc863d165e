"""Pickling compiled graphs and the code around them."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import pkgutil
import re
import types
from collections.abc import Sequence
from typing import Any

import torch

from fxgraft._torch.operators import OpOverload, OpOverloadPacket
from fxgraft.cache.fingerprint import Unkeyable, reached
from fxgraft.cache.libraries import is_versioned
from fxgraft.cache.store import Cache
from fxgraft.compilers.inductor.builds import BuiltPiece
from fxgraft.compilers.inductor.cached_piece import CachedPiece
from fxgraft.graph.codegen import PythonCode
from fxgraft.ops.prepare import Prepare


def dumps(value: Any, passes: object = None, live: Sequence[object] = ()) -> tuple[bytes, set[str]]:
    """Return the pickle, and the names of the ops that the graphs in it call, or raise `Unkeyable`.

    An `fg.prepare` function that the `passes` reach is stored as its place among those, so it may be a local one. So
    is each of the `live` objects, for which the process that loads has its own.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, passes, live)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise Unkeyable(f"the compiled code cannot be stored ({error})") from error
    return file.getvalue(), pickler.ops


def loads(data: bytes, passes: object = None, live: Sequence[object] = ()) -> Any:
    return _Unpickler(io.BytesIO(data), passes, live).load()


class CodePickler(pickle.Pickler):
    """Also pickles code objects, and modules and ops by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, (OpOverload, OpOverloadPacket)):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, passes: object, live: Sequence[object]) -> None:
        super().__init__(file)
        self._marked, self._live = functools.cache(lambda: reached(passes, Prepare)), live

    def persistent_load(self, place: int) -> object:
        return self._live[~place] if place < 0 else self._marked()[place]


class _Pickler(CodePickler):
    def __init__(self, file: io.BytesIO, passes: object, live: Sequence[object]) -> None:
        super().__init__(file)
        self.ops: set[str] = set()
        self._marked = functools.cache(lambda: reached(passes, Prepare))
        self._live = {value if type(value) is Cache else id(value): ~place for place, value in enumerate(live)}

    def persistent_id(self, value: Any) -> int | None:
        is_users = type(value) is Prepare and not is_versioned(value.__module__)
        if is_users and value in self._marked():
            return self._marked().index(value)
        return self._live.get(value if type(value) is Cache else id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PythonCode):
            self.ops.update(value.ops)
        elif isinstance(value, (BuiltPiece, CachedPiece)):
            self.ops.update(map("::".join, re.findall(r"\btorch\.ops\.(\w+)\.(\w+)\.\w+\(", value.source)))
        elif isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
            raise Unkeyable(f"the compiled code holds a {type(value).__name__}")
        return super().reducer_override(value)


def _code(bare: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants)
