"""What turns one piece into code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxgraft._torch import aot, fakes, toolchain
from fxgraft.cache.machine import machine
from fxgraft.compilers.inductor import driver
from fxgraft.compilers.inductor.builds import BuiltPiece
from fxgraft.compilers.inductor.old_values import note_overlaps
from fxgraft.graph.identity import identify
from fxgraft.graph.values import mode_of, value_of
from fxgraft.inductor import post_grad_hook
from fxgraft.observer import Observer
from fxgraft.pieces.share import Piece
from fxgraft.rewrite import Pass
from fxgraft.tune.autotuner import Tuner

Code = Callable[..., Sequence[Any]]
Compiler = Callable[[fx.GraphModule, list[Any]], Code]


@dataclass(frozen=True)
class PieceCompiler:
    compiler: str | Compiler
    tuner: Tuner | None
    post_grad_passes: Mapping[str, Pass]
    inductor_config: Mapping[str, Any]
    cache: bool
    observer: Observer
    _building: list[BuiltPiece] = field(default_factory=list)

    def time_kernels(self, pieces: Sequence[Piece]) -> None:
        """Before any of them is compiled, as a C++ build that runs beside the trials would spoil them."""
        if self.tuner is not None:
            with self.observer.stage("tune"):
                toolchain.wait()
                self._finish_builds()
                self.tuner.time_linear_layers([each.graph.graph for each in {p.key: p for p in pieces}.values()])

    def __call__(self, piece: Piece) -> Code:
        toolchain.wait()
        self.observer.compiling(piece)
        module = aot.working_copy(piece.graph)
        hooks = driver.hooks_in(self.inductor_config) if self.compiler == "inductor" else []
        # Kernels are chosen last, so that no pass finds its pattern replaced by one.
        tune_in_hook = bool(hooks or self.post_grad_passes)
        if self.tuner is not None and not tune_in_hook:
            with self.observer.stage("tune"):
                self.tuner(module.graph)
        module.recompile()
        with self.observer.stage("compile"):
            if self.compiler == "eager":
                return fx.GraphModule(module, module.graph).forward
            if callable(self.compiler):
                with fakes.real_tensors():
                    return self.compiler(fx.GraphModule(module, module.graph), example_inputs(module))
            note_overlaps(module.graph)
            last = self.tuner.choose_for_linear_layers if self.tuner and tune_in_hook else None
            hook = post_grad_hook(self.post_grad_passes, self.observer, hooks, last)
            return self._with_inductor(module, {**self.inductor_config, driver.POST_GRAD_HOOK: hook})

    def finish(self) -> None:
        """Waits for the C++ builds, which have run beside the compiles of later pieces."""
        with self.observer.stage("compile"):
            self._finish_builds()

    def _finish_builds(self) -> None:
        while self._building:
            self._building.pop().finish()

    def _with_inductor(self, module: fx.GraphModule, config: Mapping[str, Any]) -> Code:
        values = [value_of(node) for node in module.graph.nodes]
        if any(isinstance(value, torch.Tensor) and value.device.type == "cpu" for value in values):
            with driver.configured(config):
                driver.require_cpp_compiler()
        # Torch's own key leaves out the instruction set, though the code that it stores is written for one.
        key = f"{identify(module).key} {machine()}" if self.cache else None
        code = driver.compile_piece(module, example_inputs(module), config, key)
        if isinstance(code, BuiltPiece):
            self._building.append(code)
        return code


def example_inputs(module: fx.GraphModule) -> list[Any]:
    """Fake inputs for a piece. No two share storage, as holds for any that the piece writes."""
    mode = mode_of(module.graph)
    return [fakes.fresh(value_of(node), mode) for node in module.graph.find_nodes(op="placeholder")]


def link(outer: fx.GraphModule, pieces: Sequence[Piece], codes: Sequence[Code], tuner: Tuner | None) -> aot.Run:
    """The outer graph, which it takes over, with each piece's code in the piece's place."""
    if tuner is not None:
        tuner.choose_among_kernels(outer.graph)
        outer.meta["fxgraft_watcher"] = tuner.watcher
    for piece, code in zip(pieces, codes, strict=True):
        name = str(piece.call.target)
        piece.call.op, piece.call.target = "call_function", Target(code)
        delattr(outer, name)
    return aot.boxed(outer)


class Target:
    """Any callable as one that FX can write a call to."""

    __name__ = "compiled"

    def __init__(self, code: Code) -> None:
        self.code = code

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.code(*args)
