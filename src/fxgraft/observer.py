"""The one hook through which checks, reports and progress bars watch the stages, and the records that it is given.

Graphs arrive live: later stages go on editing them, so an observer copies what it wants to keep.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import fx

Role = Literal["inference", "forward", "backward"]
Stage = Literal["lower", "rewrite", "offload", "share", "tune", "compile"]
Code = Callable[..., Sequence[Any]]
"""Runs a piece or a block on its inputs."""
Run = Callable[[list[Any]], Sequence[Any]]
"""Runs a graph on a list of inputs, which it may empty so that each is freed after its last use."""


@dataclass(frozen=True)
class Where:
    """A place is a module's path, such as `model.layers.3.mlp`, and the innermost line of source outside torch."""

    module: str = ""
    file: str = ""
    line: int = 0
    code: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        return f"{self.module} ({place})" if self.module and place else self.module or place or "an unknown place"

    def __contains__(self, text: str) -> bool:
        return text in str(self)


@dataclass(frozen=True)
class Refusal:
    """A refusal is a near miss of the rule named `rule`."""

    rule: str
    reason: str
    where: Where

    def __str__(self) -> str:
        return f"{self.rule} at {self.where}: {self.reason}"


@dataclass(frozen=True)
class GraphBreak:
    """A graph break is a line that Dynamo cannot capture. It ends a graph, or has a whole function run eagerly."""

    where: Where
    reason: str
    cost: Mapping[str, int] = field(default_factory=dict, hash=False)
    """In a report, how many sites each rule loses to it."""
    lines: frozenset[tuple[str, int]] = field(default=frozenset(), repr=False)
    """The file and line of the break, and of each call that leads to it."""

    def __str__(self) -> str:
        return f"graph break at {self.where}: {self.reason}"


class MatchedSite(Protocol):
    """This is what an observer can ask of a site that is about to be replaced."""

    @property
    def where(self) -> Where: ...

    @property
    def inputs(self) -> list[fx.Node]: ...

    @property
    def outputs(self) -> list[fx.Node]: ...

    def before(self) -> fx.GraphModule: ...

    def after(self) -> fx.GraphModule: ...


class Delegate(Protocol):
    """A delegate is a runtime that can run some ops. `docs/offload.md` lists the optional members."""

    def supports(self, node: fx.Node) -> bool: ...

    def compile(self, graph_module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Sequence[Any]]: ...


def delegate_name(delegate: Delegate) -> str:
    return str(getattr(delegate, "name", type(delegate).__name__))


@dataclass(frozen=True)
class Reason:
    """A reason says why one call stays in PyTorch."""

    op: str
    why: str
    where: Where

    def __str__(self) -> str:
        return f"{self.op} at {self.where}: {self.why}"


@dataclass(frozen=True, eq=False)
class Block:
    """A block holds calls that run together on one delegate, or in PyTorch. `Offload.plan` and a report give blocks.

    Attributes:
        delegate, name: The delegate and its name, or None and "PyTorch".
        graph: The calls, as a `GraphModule` that returns a tuple.
        ops: The number of compute ops.
        reasons, causes: Why each op stays in PyTorch, as sentences and as records with `op`, `why` and `where`.

    >>> class Idle:
    ...     supports = compile = lambda *args: False
    >>> [(block.name, block.ops) for block in fg.Offload(Idle()).plan(torch.fx.symbolic_trace(lambda x: x.sin()))]
    [('PyTorch', 1)]
    """

    delegate: Delegate | None
    """None for PyTorch."""
    make_graph: Callable[[], fx.GraphModule] = field(repr=False)
    ops: int
    """How many compute ops of the planned graph it holds. Views, `getitem`, constants and size arithmetic are none."""
    causes: tuple[Reason, ...] = ()
    """One for each op left in PyTorch. A delegate's block has some only if another delegate failed to compile them."""

    @functools.cached_property
    def graph(self) -> fx.GraphModule:
        """Return the block's calls, which return a tuple. Nothing edits it."""
        return self.make_graph()

    @property
    def name(self) -> str:
        return "PyTorch" if self.delegate is None else delegate_name(self.delegate)

    @property
    def reasons(self) -> list[str]:
        """Return the causes as sentences."""
        return [str(cause) for cause in self.causes]


@dataclass(frozen=True)
class Piece:
    """A piece is a part of a graph for the compiler. `call` is where the outer graph runs it.

    Pieces with one `key` differ at most in the names of their nodes and of their `symbols`.
    """

    graph: fx.GraphModule
    key: str
    symbols: tuple[Hashable, ...]
    call: fx.Node


@dataclass(frozen=True)
class Choice:
    """A choice is the kernel picked for one distinct site, with the seconds that each right candidate took."""

    site: str
    kernel: str
    seconds: Mapping[str, float]


class Observer:
    """This observer ignores all. Subclasses override the events that they care for, listed in the order they come."""

    def captured(self, graph_module: fx.GraphModule) -> Observer:
        """Receive a graph from Dynamo, and return the observer that is to get all later events of that graph.

        Dynamo may drop the graph before `lowered` and capture the frame again.
        """
        return self

    def stage(self, name: Stage) -> AbstractContextManager[object]:
        """Return a context around one step. Steps do not nest, and a name may come several times."""
        return nullcontext()

    def lowered(self, graph_module: fx.GraphModule, joint: bool) -> None:
        """Receive the functional ATen graph that passes will see. In training it is `joint`: forward and backward."""

    def before_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        """A pass is about to run. A rule may run again; the name of a built-in pass begins with `fxgraft.`."""

    def fired(self, name: str, site: MatchedSite) -> None:
        """The rule `name` is about to replace `site`, whose nodes are still in the graph."""

    def after_pass(self, name: str, graph: fx.Graph, post_grad: bool) -> None:
        """The pass has returned. One that raises comes out of the backend as a `PassError` instead."""

    def refused(self, refusal: Refusal) -> None:
        """Receive a near miss that is still there after the rules have settled."""

    def copied(self, name: str) -> None:
        """A replacement of the rule `name` writes to a value that is still needed, so it is given a copy."""

    def final(self, graph_module: fx.GraphModule, role: Role) -> None:
        """Receive the graph after the last pass, with writes back in place. A backward graph comes on first use."""

    def offloaded(self, blocks: Sequence[Block], role: Role) -> None:
        """Receive the blocks into which the final graph is divided between delegates and PyTorch."""

    def shared(self, pieces: Sequence[Piece], role: Role) -> None:
        """Receive the pieces left for the compiler, in order. Those with one key are compiled once."""

    def compiling(self, piece: Piece) -> None:
        """A piece goes to the compiler: one of those `shared`, or a copy of one for one of the backend's `sizes`."""

    def tuned(self, choice: Choice) -> None:
        """A kernel was picked for one distinct site."""

    def compiled(self, run: Run, role: Role) -> Run:
        """Return what runs the final graph, from a list of inputs, which it empties, to its outputs.

        The result is run in its place. The inputs of an inference or forward graph are those of the lowered graph,
        less the tangents.
        """
        return run
