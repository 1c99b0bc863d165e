"""A report on one screen. Names from the user's code are never read as markup."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from fxgraft.observer import GraphBreak
from fxgraft.report.data import ReportData

_MOST_FAILURES = 8
_MOST_MISSES = 3


def plain(report: ReportData) -> str:
    console = Console(file=io.StringIO(), width=1000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(render(report))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def render(report: ReportData) -> RenderableType:
    verdict = Text("ok", "bold green") if report.ok else Text("FAILED", "bold red")
    head = [Text.assemble(verdict, "  ", (report.name, "bold")), *_failures(report)]
    rules, misses = [_rules(report)] if report.matches else [], list(map(Text, nearest_misses(report)))
    sections: list[Sequence[RenderableType]] = [head, rules, misses]
    sections += [list(map(Text, lines)) for lines in (graph_breaks(report), _left_in_torch(report))]
    rest = [part for section in sections if section for part in (*section, Text())]
    return Group(*rest, _facts(report), *(Text(note, "dim") for note in report.notes))


def nearest_misses(report: ReportData, every_rule: bool = False) -> Iterator[str]:
    """Yield the first few reasons of each rule with no site, or of `every_rule`, each with one place."""
    for rule, sites in report.matches.items():
        own = [refusal for refusal in report.refusals if refusal.rule == rule and (every_rule or not sites)]
        counts = Counter(refusal.reason for refusal in own)
        if own:
            yield f"Nearest misses of {rule}:" if sites else f"{rule} has no site. Nearest misses:"
        for reason in list(counts)[:_MOST_MISSES]:
            place = next(refusal.where for refusal in own if refusal.reason == reason)
            yield f"  {reason}"
            yield f"    at {place}" + (f" and {counts[reason] - 1} more" if counts[reason] > 1 else "")


def graph_breaks(report: ReportData) -> Iterator[str]:
    """Yield the first few graph breaks, the dearest first, each with its line and what it costs."""
    for found in sorted(report.graph_breaks, key=lambda found: -sum(found.cost.values()))[:_MOST_MISSES]:
        yield f"Graph break at {found.where}"
        yield from (f"  {line}" for line in (found.where.code, found.reason, cost(found)) if line)
    if len(report.graph_breaks) > _MOST_MISSES:
        yield f"and {len(report.graph_breaks) - _MOST_MISSES} more graph breaks"


def cost(found: GraphBreak) -> str:
    counts = [f"{rule} {count} {'site' if count == 1 else 'sites'}" for rule, count in found.cost.items()]
    return f"It costs {', '.join(counts)}." if counts else ""


def _left_in_torch(report: ReportData) -> Iterator[str]:
    counts = Counter((cause.op, cause.why) for block in report.blocks for cause in block.causes)
    if counts:
        yield "Left in PyTorch:"
    yield from (f"  {count} {op}: {why}" for (op, why), count in counts.most_common(_MOST_FAILURES))
    if len(counts) > _MOST_FAILURES:
        yield f"  and {len(counts) - _MOST_FAILURES} more"


def facts(report: ReportData) -> Iterator[tuple[str, str, str]]:
    """Yield the headline figures, each between its label and a remark."""
    yield "pieces", str(report.pieces), f"{report.unique_pieces} unique"
    if len(report.graphs) > 1:
        recompiles = sum(record.recompile_reason is not None for record in report.graphs)
        yield "graphs", str(len(report.graphs)), f"{recompiles} recompiled"
    if report.blocks:
        counts = Counter(block.name for block in report.blocks)
        yield "blocks", str(len(report.blocks)), ", ".join(f"{count} in {name}" for name, count in counts.items())
        yield "offloaded", f"{report.coverage:.1%}", f"of {sum(block.ops for block in report.blocks)} compute ops"
    if report.kernels:
        counts = Counter(choice.kernel for choice in report.kernels)
        yield "tuned shapes", str(counts.total()), ", ".join(f"{name} for {count}" for name, count in counts.items())
    for name, loss in report.losses.items():
        yield f"error of {name}", _percent(loss.error), f"at its worst site, tolerance {_percent(loss.tolerance)}"
    if (error := report.error) is not None and error.relative is not None:
        yield "error at the output", _percent(error.relative), f"largest {error.error:.2g}, in {error.path}"
    elif error is not None:
        yield "largest error", f"{error.error:.2g}", f"tolerance {error.tolerance:.2g}, in {error.path}"
    if report.first_result_seconds is not None:
        yield "first result", duration(report.first_result_seconds), "with no graph cache"
    if report.call_seconds and report.eager_call_seconds:
        speed = report.eager_call_seconds / report.call_seconds
        yield "a call", duration(report.call_seconds), f"eager {duration(report.eager_call_seconds)}, {speed:.2f}x"


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _failures(report: ReportData) -> Iterator[Text]:
    yield from (Text(f"- {failure}", "red") for failure in report.failures[:_MOST_FAILURES])
    if len(report.failures) > _MOST_FAILURES:
        yield Text(f"- and {len(report.failures) - _MOST_FAILURES} more", "red")
    if report.blame is not None:
        yield Text(f"blame: {report.blame.name}", "bold")


def _rules(report: ReportData) -> Table:
    copies = any(report.copies.values())
    table = Table("rule", box=None, pad_edge=False)
    for heading in ["sites", "copies"][: 1 + copies]:
        table.add_column(heading, justify="right")
    for name, sites in report.matches.items():
        numbers = [sites, report.copies.get(name, 0)][: 1 + copies]
        table.add_row(Text(name), *map(str, numbers), style=None if sites else "dim")
    return table


def _facts(report: ReportData) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, value, remark in facts(report):
        table.add_row(label, Text.assemble(value, (f" ({remark})", "dim")))
    return table
