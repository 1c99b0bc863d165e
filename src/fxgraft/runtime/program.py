"""The result of a compile, as data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxgraft._torch import aot
from fxgraft.cache.store import Cache
from fxgraft.graph.codegen import PythonCode
from fxgraft.graph.meta import WEIGHT
from fxgraft.kernels import native
from fxgraft.observer import Code, Piece, Run
from fxgraft.ops.prepared_values import RELEASED, is_released
from fxgraft.passes.hoist import Hoisted
from fxgraft.runtime import pickling
from fxgraft.runtime.alias_guard import InputAliasGuard
from fxgraft.runtime.convention import Convention, without_gradients
from fxgraft.runtime.prepared import PreparedInputs
from fxgraft.runtime.required import Outcome
from fxgraft.runtime.training import BackwardConvention, TrainingStep
from fxgraft.tune.autotuner import Autotuner
from fxgraft.tune.first_call import original_name


class PieceCall:
    """Runs a piece for the outer graph. Its `code` can be swapped."""

    __name__ = "piece"

    def __init__(self, code: Code) -> None:
        self.code = code

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.code(*args)


@dataclass(eq=False)
class Program:
    """Holds the outer graph of one inference, forward or backward graph, with its pieces' code.

    It holds no model, graph of fake tensors or observer. Call it with a list of inputs, which it empties.
    """

    outer: Run
    pieces: list[PieceCall]
    prepared: PreparedInputs
    read: Sequence[int]
    """The positions of the weights that it reads itself, and not only through what a user's rule has prepared."""
    input_ids: Sequence[int] = ()
    """The `id` of each input of the latest call."""
    autotuner: Autotuner | None = None
    """Picks among an op's kernels at their first call. It is not pickled."""
    convention: Convention | None = None
    """How to call it in place of the captured graph, if it is to be stored."""
    is_forward: bool = False
    on_backward: Callable[[str | None], None] | None = None
    """Is called when the backward graph is compiled, with the reason why it cannot be stored, if so."""
    backward: tuple[Program, BackwardConvention] | None = None
    """That of a forward graph which is to be stored, once it is compiled."""
    alias_guard: InputAliasGuard | None = None
    digest: str | None = None
    """That of the `Listing` of the graph after the last pass, if it is to be stored and its sizes are fixed."""
    required: Outcome | None = None

    @staticmethod
    def link(
        outer: fx.GraphModule, pieces: Sequence[Piece], codes: Sequence[Code], hoisted: Sequence[Hoisted]
    ) -> Program:
        """Take over the outer graph, and put each piece's code in the piece's place."""
        calls = list(map(PieceCall, codes))
        for piece, call in zip(pieces, calls, strict=True):
            delattr(outer, str(piece.call.target))
            piece.call.op, piece.call.target = "call_function", call
        aot.take_inputs_as_list(outer.graph)
        inputs = enumerate(outer.graph.find_nodes(op="placeholder"))
        tuned = {at for step in hoisted if step.recipe.is_tuned for at in step.weights}
        read = [at for at, node in inputs if node.meta.get(WEIGHT) and (node.users or at in tuned)]
        return Program(PythonCode.of(outer), calls, PreparedInputs(hoisted), read)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self.required is not None:
            self.required.note()
        if not self.input_ids and any(is_released(inputs[at]) for at in self.read):
            raise RuntimeError(f"This call needs a graph that reads a weight itself, but {RELEASED}")
        self.input_ids = list(map(id, inputs))
        if self.prepared.hoisted:
            inputs += self.prepared(inputs)
        return self.outer(inputs)

    def add_backward(self, backward: tuple[Program, BackwardConvention] | str) -> None:
        """Take the compiled backward graph, or the reason why it cannot be stored."""
        self.backward = None if isinstance(backward, str) else backward
        notify, self.on_backward = self.on_backward, None
        if notify is not None:
            notify(backward if isinstance(backward, str) else None)

    def in_place_of_graph(self, constants: Mapping[str, Any]) -> Callable[..., Any]:
        """Return what runs as the captured graph did, given its own tensors, on inputs that pass `alias_guard`."""
        assert self.convention is not None
        run: Run = without_gradients(self)
        if self.backward is not None:
            run = TrainingStep(self, self.backward[0], self.convention.wrapping, self.backward[1])
        return functools.partial(self.convention, run, constants)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"autotuner": None, "input_ids": (), "on_backward": None}

    def dumps(self, passes: object = None, live: Sequence[object] = ()) -> tuple[bytes, dict[str, bool]]:
        """Return the pickle, and the ops that it needs, each with whether its kernels are tuned. Raise `Unkeyable`."""
        data, called = pickling.dumps(self, passes, live)
        return data, {original_name(name): original_name(name) != name for name in sorted(called)}

    @staticmethod
    def loads(
        data: bytes, ops: dict[str, bool], cache: Cache, passes: object = None, live: Sequence[object] = ()
    ) -> Program:
        """Make a program from what `dumps` gave, with the kernels and libraries that it needs."""
        autotuner = Autotuner(cache)
        native.load_for(ops, cache)
        for name in filter(ops.get, ops):
            autotuner.twin_of(name)
        program: Program = pickling.loads(data, passes, live)
        program.autotuner = autotuner
        return program
