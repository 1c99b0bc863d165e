"""The one hook through which checks, reports and progress bars watch the stages.

Graphs arrive live: later stages go on editing them, so an observer copies what it wants to keep.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import fx

    from fxgraft._torch.aot import Run
    from fxgraft.offload import Block
    from fxgraft.pieces.share import Piece
    from fxgraft.rewrite import Refusal, Site
    from fxgraft.tune.autotuner import Choice

Role = Literal["inference", "forward", "backward"]
Stage = Literal["lower", "rewrite", "offload", "share", "tune", "compile"]


class Observer:
    """Sees nothing. Subclasses override the events that they care for, listed here in the order they come."""

    def captured(self, graph_module: fx.GraphModule) -> Observer:
        """Dynamo handed over a graph. The observer returned gets all later events of that graph.

        Dynamo may drop the graph before `lowered` and capture the frame again.
        """
        return self

    def stage(self, name: Stage) -> AbstractContextManager[object]:
        """A context around one step. Steps do not nest, and a name may come several times."""
        return nullcontext()

    def lowered(self, graph_module: fx.GraphModule, joint: bool) -> None:
        """The functional ATen graph that passes will see. In training it is `joint`: forward and backward."""

    def before_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        """A pass is about to run. A rule runs again after a round in which any rule fired."""

    def fired(self, name: str, site: Site) -> None:
        """The rule `name` is about to replace `site`, whose nodes are still in the graph."""

    def after_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        """The pass has returned. One that raises comes out of the backend as a `PassError` instead."""

    def refused(self, refusal: Refusal) -> None:
        """A near miss that is still there after the rules have settled."""

    def copied(self, name: str) -> None:
        """A replacement of the rule `name` writes to a value that is still needed, so it is given a copy."""

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        """The graph after the last pass, with writes back in place. A backward graph comes on first use."""

    def offloaded(self, blocks: Sequence[Block], role: Role) -> None:
        """How the final graph is divided between delegates and PyTorch."""

    def shared(self, pieces: Sequence[Piece], role: Role) -> None:
        """The pieces left for the compiler, in order. Those with one key are compiled once."""

    def compiling(self, piece: Piece) -> None:
        """A piece goes to the compiler: one of those `shared`, or a copy of one for one of the backend's `sizes`."""

    def tuned(self, choice: Choice) -> None:
        """A kernel was picked for one distinct site."""

    def compiled(self, run: Run, role: Role) -> Run:
        """What runs the final graph, from a list of inputs, which it empties, to its outputs.

        The result is run in its place. The inputs of an inference or forward graph are those of the lowered graph,
        less the tangents.
        """
        return run
