"""What the backend asks of a compiler."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph.values import mode_of, value_of
from fxgraft.observer import Code, Observer
from fxgraft.rewrite import Pass
from fxgraft.tune.autotuner import Autotuner


@dataclass(frozen=True)
class Settings:
    """Holds what a compiler is told of the backend, for one captured graph."""

    observer: Observer
    autotuner: Autotuner | None
    post_grad_passes: Mapping[str, Pass]
    inductor_config: Mapping[str, Any]
    cache: bool
    trusts_inputs: bool = False
    """Whether a piece's inputs are sure to have the strides of its fakes, as guards and other pieces give them all."""


class Compiler(Protocol):
    """Turns pieces into code. A class that inherits from it gets the defaults."""

    is_built_in: bool = True
    """Whether its pieces may call our own kernels, and its code may be stored for a warm start."""
    runs_post_grad_passes: bool = False
    overwrites_donated: bool = False
    """Whether its code may use the storage of an input that is marked as `DONATED`."""

    def start(self) -> None:
        """Begin, in the background, any work that needs no graph."""
        return None

    def load(self) -> None:
        """Import what a compile needs, at a time when the caller would only wait for C++ builds."""
        return None

    def compiling(self) -> AbstractContextManager[None]:
        """Return what stands around the compiles of one graph's pieces."""
        return nullcontext()

    def check(self, settings: Settings) -> None:
        """Raise for a setting that it would not honour."""
        return None

    def has_later_passes(self, settings: Settings) -> bool:
        """Return whether passes run inside it. Then it chooses kernels itself, so that it hides no site from them."""
        return False

    def compile(self, module: fx.GraphModule, settings: Settings) -> Code:
        """Compile a piece, which it takes over. The code may go on building until its first call."""

    def wait(self, code: Code) -> None:
        """Return once the code is built."""
        return None


def example_inputs(module: fx.GraphModule) -> list[Any]:
    """Return fake inputs for a piece. No two share storage, as holds for any that the piece writes."""
    mode = mode_of(module.graph)
    return [fakes.fresh(value_of(node), mode) for node in module.graph.find_nodes(op="placeholder")]
