"""A report as plain data."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fxgraft.graph import op_name

if TYPE_CHECKING:
    from fxgraft.report.records import Measure
    from fxgraft.report.report import Report


def to_json(report: Report) -> str:
    return json.dumps(to_data(report), indent=2, allow_nan=False)


def to_data(report: Report) -> dict[str, Any]:
    return {
        "name": report.name,
        "ok": report.ok,
        "failures": report.failures,
        "notes": report.notes,
        "matches": report.matches,
        "copies": report.copies,
        "pieces": report.pieces,
        "unique_pieces": report.unique_pieces,
        "error": report.error and _error(report.error),
        "blame": report.blame and asdict(report.blame),
        "missing": [op_name(each) for each in report.missing],
        "forbidden": [op_name(each) for each in report.forbidden],
        "refusals": [asdict(each) for each in report.refusals],
        "sites": [{"rule": each.rule, "where": asdict(each.where)} for each in report.sites],
        "graphs": [
            {"role": each.role, "nodes": len(each.final.graph.nodes), "recompile_reason": each.recompile_reason}
            for each in report.graphs
        ],
        "coverage": report.coverage,
        "blocks": [
            {"delegate": None if each.delegate is None else each.name, "ops": each.ops, "reasons": each.reasons}
            for each in report.blocks
        ],
        "kernels": [
            {"site": each.site, "kernel": each.kernel, "seconds": dict(each.seconds)} for each in report.kernels
        ],
        "stage_seconds": report.stage_seconds,
        "first_result_seconds": report.first_result_seconds,
        "call_seconds": report.call_seconds,
        "eager_call_seconds": report.eager_call_seconds,
    }


def _error(measure: Measure) -> dict[str, Any]:
    """JSON has no infinity, so a NaN in the wrong place gives null."""
    largest, tolerance = (each if math.isfinite(each) else None for each in (measure.error, measure.tolerance))
    return {"path": measure.path, "largest": largest, "tolerance": tolerance}
