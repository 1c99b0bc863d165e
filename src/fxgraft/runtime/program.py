"""The result of a compile, as data."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft._torch import aot
from fxgraft._torch.aot import BareCall
from fxgraft.cache.store import Cache
from fxgraft.graph.codegen import PythonCode
from fxgraft.kernels.linear import few_rows
from fxgraft.observer import Code, Piece
from fxgraft.runtime import pickling
from fxgraft.runtime.alias_guard import InputAliasGuard
from fxgraft.tune.autotuner import Autotuner
from fxgraft.tune.first_call import original_name


class PieceCall:
    """Runs a piece for the outer graph. Its `code` can be swapped."""

    __name__ = "piece"

    def __init__(self, code: Code) -> None:
        self.code = code

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.code(*args)


@dataclass
class Program:
    """Holds the outer graph of one inference, forward or backward graph, with its pieces' code.

    It holds no model, graph of fake tensors or observer. Call it with a list of inputs, which it empties.
    """

    outer: PythonCode
    pieces: list[PieceCall]
    autotuner: Autotuner | None = None
    """Picks among an op's kernels at their first call. It is not pickled."""
    bare_call: BareCall | None = None
    """How to call it in place of the captured graph, where that needs nothing else of AOTAutograd's."""
    alias_guard: InputAliasGuard | None = None
    digest: str | None = None
    """That of the `Listing` of the graph after the last pass, if it is to be stored and its sizes are fixed."""

    @staticmethod
    def link(outer: fx.GraphModule, pieces: Sequence[Piece], codes: Sequence[Code]) -> Program:
        """Take over the outer graph, and put each piece's code in the piece's place."""
        calls = list(map(PieceCall, codes))
        for piece, call in zip(pieces, calls, strict=True):
            delattr(outer, str(piece.call.target))
            piece.call.op, piece.call.target = "call_function", call
        aot.take_inputs_as_list(outer.graph)
        return Program(PythonCode.of(outer), calls)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self.outer(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"autotuner": None}

    def dumps(self) -> tuple[bytes, dict[str, bool]]:
        """Return the pickle, and the ops that it needs, each with whether its kernels are tuned. Raise `Unkeyable`."""
        data, called = pickling.dumps(self)
        return data, {original_name(name): original_name(name) != name for name in sorted(called)}

    @staticmethod
    def loads(data: bytes, ops: dict[str, bool], cache: Cache) -> Program:
        """Make a program from what `dumps` gave, with the kernels and libraries that it needs."""
        autotuner = Autotuner(cache)
        for name in filter(ops.get, ops):
            autotuner.twin_of(name)
        few_rows.load_stored(cache)
        program: Program = pickle.loads(data)
        program.autotuner = autotuner
        return program
