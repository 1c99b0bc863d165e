"""What a check keeps of each stage."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import fx

from fxgraft.observer import Where


@dataclass(frozen=True)
class Measure:
    """A measure holds the largest absolute error in the value at `path`, and the largest that would pass."""

    path: str
    error: float = 0.0
    tolerance: float = 0.0
    fault: str | None = None
    exceeded: tuple[str, float] | None = None
    """The bound that the fault is about, where it is not `tolerance`: `typical` or `scale`, with its value."""
    relative: float | None = None
    """Where a lossy rule is at work: the root mean square of the error, as a share of that of the expected value."""

    @property
    def share(self) -> float:
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0

    def __str__(self) -> str:
        return f"{self.path} {self.fault or 'agrees'}"


@dataclass(frozen=True)
class Loss:
    """A loss is a lossy rule's largest error at a site, and its tolerance. Both are shares of a root mean square."""

    error: float
    tolerance: float


@dataclass
class GraphRecord:
    """This holds one compiled graph at each stage. In training, passes see the forward and backward as one graph."""

    captured: fx.GraphModule
    lowered: fx.GraphModule
    final: fx.GraphModule
    before: dict[str, fx.GraphModule] = field(default_factory=dict)
    """By the name of the pass, before its first run."""
    after: dict[str, fx.GraphModule] = field(default_factory=dict)
    """By the name of the pass, after the last run that changed the graph."""
    built_in: dict[str, fx.GraphModule] = field(default_factory=dict)
    """By the name of each built-in pass that changed the graph, after it."""
    role: str = "inference"
    """Or `forward`, or `backward`. A backward graph shares the earlier stages with its forward."""
    recompile_reason: str | None = None
    """The guard that failed, if the same code was compiled before."""


@dataclass(frozen=True)
class SiteRecord:
    """This is a place where a rule fired. Sites that compute the same on the same sizes share `before` and `after`."""

    rule: str
    where: Where
    before: fx.GraphModule = field(repr=False)
    after: fx.GraphModule = field(repr=False)


@dataclass(frozen=True)
class Part:
    """A part is a piece or an offload block on the map of the model. Equal pieces have one `label`."""

    label: str
    ops: int
    modules: dict[str, int]
    """How many of its calls come from each module."""


@dataclass(frozen=True)
class Blame:
    """A blame names what first made the result wrong: a rule, a pass, `lowering`, `compiler` or `delegate`."""

    name: str
    where: Where
    reason: str
    repro: str = field(repr=False)
    """A script that shows the fault by itself."""

    def __str__(self) -> str:
        return f"{self.name} at {self.where}: {self.reason}" if self.where != Where() else f"{self.name}: {self.reason}"
