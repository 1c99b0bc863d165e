"""All that `check` found out, as data. The formats read it."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from fxgraft.graph.names import OpName, op_name
from fxgraft.observer import Block, Choice, GraphBreak, Refusal
from fxgraft.offload import coverage
from fxgraft.report.records import Blame, GraphRecord, Loss, Measure, Part, SiteRecord
from fxgraft.report.verdict import Verdict


@dataclass(repr=False)
class ReportData(Verdict):
    """This holds the fields of a `Report`."""

    name: str = ""
    matches: dict[str, int] = field(default_factory=dict)
    sites: list[SiteRecord] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    losses: dict[str, Loss] = field(default_factory=dict)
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
        """Return the share of compute ops that run on a delegate."""
        return coverage(self.blocks)

    def to_json(self) -> str:
        """Return the report as JSON text, less the graphs."""
        data = {
            "name": self.name,
            "ok": self.ok,
            "failures": self.failures,
            "notes": self.notes,
            "matches": self.matches,
            "copies": self.copies,
            "pieces": self.pieces,
            "unique_pieces": self.unique_pieces,
            "error": self.error and _error(self.error),
            "blame": self.blame and asdict(self.blame),
            "missing": [op_name(op) for op in self.missing],
            "forbidden": [op_name(op) for op in self.forbidden],
            "refusals": [asdict(refusal) for refusal in self.refusals],
            "graph_breaks": [
                {"where": asdict(found.where), "reason": found.reason, "cost": dict(found.cost)}
                for found in self.graph_breaks
            ],
            "losses": {
                name: {"error": _finite(loss.error), "tolerance": loss.tolerance} for name, loss in self.losses.items()
            },
            "sites": [{"rule": site.rule, "where": asdict(site.where)} for site in self.sites],
            "graphs": [
                {
                    "role": record.role,
                    "nodes": len(record.final.graph.nodes),
                    "recompile_reason": record.recompile_reason,
                }
                for record in self.graphs
            ],
            "coverage": self.coverage,
            "blocks": [
                {"delegate": None if block.delegate is None else block.name, "ops": block.ops, "reasons": block.reasons}
                for block in self.blocks
            ],
            "kernels": [
                {"site": choice.site, "kernel": choice.kernel, "seconds": dict(choice.seconds)}
                for choice in self.kernels
            ],
            "stage_seconds": self.stage_seconds,
            "first_result_seconds": self.first_result_seconds,
            "call_seconds": self.call_seconds,
            "eager_call_seconds": self.eager_call_seconds,
        }
        return json.dumps(data, indent=2, allow_nan=False)


def _error(measure: Measure) -> dict[str, Any]:
    data = {"path": measure.path, "largest": _finite(measure.error), "tolerance": _finite(measure.tolerance)}
    return data if measure.relative is None else data | {"relative": _finite(measure.relative)}


def _finite(number: float) -> float | None:
    """Return a number for JSON. That has no infinity, so a NaN in the wrong place gives null."""
    return number if math.isfinite(number) else None
