"""What is worth reading when a test fails with a report in hand."""

from __future__ import annotations

from collections.abc import Iterator

from fxgraft.report.data import ReportData
from fxgraft.report.listing import changes, lines_of, shortened
from fxgraft.report.text import graph_breaks, nearest_misses

_MOST_GRAPHS = 4
_WIDEST = 200


def sections(report: ReportData) -> Iterator[tuple[str, str]]:
    """Yield a title and a text for the sites, near misses, and each pass's diff or, with none, the graph itself."""
    if report.matches:
        counts = [f"{name}: {sites}" for name, sites in report.matches.items()]
        yield "sites", "\n".join([*counts, *nearest_misses(report, every_rule=True), *graph_breaks(report)])
    diffs = list(changes(report))
    blamed = [diff for diff in diffs if report.blame and diff[0] == report.blame.name]
    for name, number, diff in (blamed or diffs)[:_MOST_GRAPHS]:
        yield f"what {name} did to graph {number}", "\n".join(diff)
    for number, record in enumerate([] if diffs else report.graphs[:_MOST_GRAPHS], 1):
        yield f"graph {number}, which no pass changed", "\n".join(shortened(lines_of(record.final)))
    if report.blame is not None:
        script = report.blame.repro.splitlines()
        is_readable = max(map(len, script)) <= _WIDEST and shortened(script) == script
        yield "a script that shows the fault", report.blame.repro if is_readable else "It is in report.blame.repro."
