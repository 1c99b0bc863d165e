"""All that `check` found out."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fxgraft.offload import coverage
from fxgraft.report import page, text
from fxgraft.report.data import to_json
from fxgraft.report.verdict import Verdict

if TYPE_CHECKING:
    from fxgraft.graph.names import OpName
    from fxgraft.observer import Block, Choice, Refusal
    from fxgraft.report.records import Blame, GraphRecord, Measure, Part, SiteRecord


@dataclass(repr=False)
class Report(Verdict):
    """A verdict with the facts behind it. `docs/check.md` describes the fields."""

    name: str = ""
    matches: dict[str, int] = field(default_factory=dict)
    sites: list[SiteRecord] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    copies: dict[str, int] = field(default_factory=dict)
    blame: Blame | None = None
    graphs: list[GraphRecord] = field(default_factory=list)
    missing: list[OpName] = field(default_factory=list)
    forbidden: list[OpName] = field(default_factory=list)
    pieces: int = 0
    unique_pieces: int = 0
    blocks: list[Block] = field(default_factory=list)
    piece_map: list[Part] = field(default_factory=list)
    block_map: list[Part] = field(default_factory=list)
    kernels: list[Choice] = field(default_factory=list)
    error: Measure | None = None
    notes: list[str] = field(default_factory=list)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    first_result_seconds: float | None = None
    call_seconds: float | None = None
    eager_call_seconds: float | None = None

    @property
    def coverage(self) -> float:
        """The share of compute ops that run on a delegate."""
        return coverage(self.blocks)

    def __str__(self) -> str:
        return text.plain(self)

    def __repr__(self) -> str:
        return f"Report(ok={self.ok}, matches={self.matches}, failures={self.failures})"

    def to_json(self) -> str:
        """The report as JSON text, less the graphs."""
        return to_json(self)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that works offline."""
        Path(path).write_bytes(page.to_html(self).encode("utf-8", "backslashreplace"))
