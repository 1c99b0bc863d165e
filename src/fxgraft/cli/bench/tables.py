"""The measurements as tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import median, quantiles

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from fxgraft.cli.bench.job import OURS, Figures, Gain, Measurements, Peer


def render(result: Measurements) -> Iterator[RenderableType]:
    yield Text(result.subject)
    yield _figures(result)
    for name, reason in result.failures.items():
        yield Text(f"{name} is not timed: {reason}")
    for reason in result.not_warm:
        yield Text(f"The warm start of {OURS} missed: {reason}")
    for name in result.figures:
        if result.tolerance is not None and result.errors[name] > result.tolerance:
            yield Text(f"{name} is off by more than rounding. Unless a rule is lossy, run fxgraft check.")
    if result.gains:
        yield _gains(result.gains)
    yield Text("Medians ± half the range of the middle half. Ratios above 1 are in fxgraft's favour.")
    if result.errors:
        yield Text("The error is the root mean square difference from eager's result, as a share of that result.")
    else:
        yield Text("No result was checked, as two eager calls give different ones.")


def _figures(result: Measurements) -> Table:
    tokens = result.tokens
    columns: dict[str, tuple[Callable[[Figures], Sequence[float]], Callable[[float], str]]] = {
        "cold start": (lambda figures: figures.cold, _time),
        "warm start": (lambda figures: figures.warm, _time),
        "generation" if tokens else "a call": (
            lambda figures: figures.call,
            (lambda seconds: f"{tokens / seconds:.1f} tokens/s") if tokens else _time,
        ),
        "peak memory": (lambda figures: figures.memory, lambda size: f"{size / 2**20:.0f} MiB"),
    }
    table = Table("", *columns, "error" if result.errors else "", box=box.SIMPLE_HEAD)
    for name, own in result.figures.items():
        cells = [show(median(pick(own))) + _spread(pick(own)) for pick, show in columns.values()]
        table.add_row(name, *cells, f"{result.errors[name]:.1g}" if name in result.errors else "")
    table.add_section()
    ours = result.figures[OURS]
    for name, own in result.figures.items():
        if name != OURS:
            ratios = [f"{median(pick(own)) / median(pick(ours)):.2f}x" for pick, _ in columns.values()]
            label = f"beside {name}{', the best peer' if name == result.best_peer else ''}"
            table.add_row(label, *(["", "", *ratios[2:]] if name == Peer.eager else ratios))
    return table


def _gains(gains: Sequence[Gain]) -> Table:
    table = Table("", "sites", "a call without it", "gain", box=box.SIMPLE_HEAD)
    for gain in gains:
        ratios = [without / whole for without, whole in zip(gain.without, gain.whole, strict=True)]
        timed = [_time(median(gain.without)), f"{median(ratios):.2f}x{_spread(ratios)}"] if ratios else []
        table.add_row(Text(gain.name), str(gain.sites) if gain.sites or not ratios else "", *timed)
    return table


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return ""
    low, middle, high = quantiles(values, method="inclusive")
    return f" ±{(high - low) / 2 / middle:.0%}"
