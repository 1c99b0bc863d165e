"""The result of `check`, with its formats."""

from __future__ import annotations

import os
from pathlib import Path

from fxgraft.report import page, text
from fxgraft.report.data import ReportData


class Report(ReportData):
    """A report is the verdict of `fg.check`, with the facts behind it. `str(report)` is one screen.

    Attributes:
        ok, failures, notes: The verdict, each failure as a sentence, and remarks that are no failure.
        blame: What first made the result wrong, with its `name`, `where`, `reason` and `repro` script; or None.
        matches, copies: By rule name, the number of its sites, and of the inputs copied for it.
        sites, refusals: Where each rule fired, and its near misses.
        graph_breaks: Each with its `where` and `reason`, and its `cost` in sites by rule name.
        losses: By the name of each lossy rule, its largest `error` at a site and its `tolerance`.
        missing, forbidden: The ops of `expect` that were not seen, and those of `forbid` that were.
        graphs: A `GraphRecord` for each compiled graph.
        pieces, unique_pieces, kernels: The pieces to compile, how many of them differ, and what tuning picked.
        blocks, coverage: The offload blocks in order, and the share of compute ops that run on a delegate.
        error: The value that came nearest to its bound, with its `path`, `error` and `tolerance`. With a lossy
            rule it is the output that is furthest from eager's, by the share `relative` of its root mean square.
        stage_seconds, first_result_seconds, call_seconds, eager_call_seconds: Times. The last two need `timed=True`.

    Example:
        >>> report = fg.check(lambda x: x.sin(), (torch.randn(4),), backend=fg.Backend(compiler="eager"))
        >>> report.ok, report.blame, len(report.graphs)
        (True, None, 1)
    """

    def __str__(self) -> str:
        return text.plain(self)

    def __repr__(self) -> str:
        return f"Report(ok={self.ok}, matches={self.matches}, failures={self.failures})"

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that works offline."""
        Path(path).write_bytes(page.to_html(self).encode("utf-8", "backslashreplace"))
