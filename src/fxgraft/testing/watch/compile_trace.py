"""What is kept of one captured graph on its way through the stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx

from fxgraft.observer import Block, Choice, Piece, Refusal, Role
from fxgraft.report.records import GraphRecord, SiteRecord
from fxgraft.runtime.required import why_no_site
from fxgraft.testing.watch.shadow import EarlyShadow, Shadow


@dataclass
class PassRun:
    """This is one run of a pass that changed the graph."""

    number: int
    name: str
    culprit: str
    """As a sentence names it: `The rule rms_norm`."""
    before: fx.GraphModule
    after: fx.GraphModule
    needs_comparing: bool
    """False for a rule, whose sites are checked, and for a pass that left an unsound graph."""


@dataclass
class Rewrites:
    """This records what the passes did to one graph."""

    steps: list[PassRun] = field(default_factory=list)
    shadows: list[Shadow | EarlyShadow] = field(default_factory=list)
    last: fx.GraphModule | None = None
    """The graph as it was last seen."""


@dataclass
class Built:
    """This follows an inference, forward or backward graph from the last pass on."""

    role: Role
    record: GraphRecord
    rewrites: Rewrites
    blocks: Sequence[Block] = ()
    pieces: Sequence[Piece] = ()
    post_grad: dict[int, Rewrites] = field(default_factory=dict)
    """By piece."""


@dataclass
class CompileTrace:
    captured: fx.GraphModule
    recompile_reason: str | None
    rewrites: Rewrites = field(default_factory=Rewrites)
    built: list[Built] = field(default_factory=list)
    sites: list[SiteRecord] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    copies: Counter[str] = field(default_factory=Counter)

    def misses(self, rules: Sequence[str]) -> dict[str, str | None]:
        """Return for each rule why it has no site in this graph, or None if it has one."""
        fired = {site.rule for site in self.sites}
        return {rule: None if rule in fired else why_no_site(rule, self.refusals) for rule in rules}
