"""The model as a row of its parts, with what happened in each."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from torch import fx

from fxgraft.graph.source import where
from fxgraft.observer import Refusal
from fxgraft.report.data import ReportData
from fxgraft.report.records import Part, SiteRecord

_MOST_COLUMNS, _MOST_ROWS, _SHORT_RUN = 40, 12, 6
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Row:
    label: str
    unit: str
    """What the counts count."""
    counts: list[int]
    total: str


@dataclass(frozen=True)
class ModelMap:
    columns: list[str]
    headings: list[tuple[str, list[str]]]
    """The columns again, with the prefix that neighbours have in common set apart."""
    sections: dict[str, list[Row]]


def map_of(report: ReportData) -> ModelMap:
    """Map the layers and the modules beside them to columns, in the order they run. Many layers share one."""
    modules = list(dict.fromkeys(where(node).module for record in report.graphs for node in _calls(record.lowered)))
    holders = _holders(modules)
    units = list(dict.fromkeys(_unit(module, holders) for module in modules))
    spans = _spans(units)
    places = {unit: at for at, span in enumerate(spans) for unit in span}

    def row(label: str, unit: str, by_module: Mapping[str, int], total: str) -> Row:
        counts = [0] * len(spans)
        for module, count in by_module.items():
            if (at := places.get(_unit(module, holders))) is not None:
                counts[at] += count
        return Row(label, unit, counts, total)

    def by_rule(sites: Iterable[SiteRecord | Refusal], unit: str) -> list[Row]:
        groups = grouped(sites, lambda site: site.rule).items()
        return [row(rule, unit, Counter(site.where.module for site in own), str(len(own))) for rule, own in groups]

    def by_label(parts: Iterable[Part]) -> list[Row]:
        return [
            row(label, "ops", sum((Counter(part.modules) for part in own), Counter[str]()), f"\u00d7{len(own)}")
            for label, own in _by_label(parts).items()
        ]

    sections = {
        "Sites": by_rule(report.sites, "sites"),
        "Near misses": by_rule(report.refusals, "near misses"),
        "Pieces": by_label(report.piece_map),
        "Blocks": by_label(report.block_map),
    }
    columns = [span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans]
    return ModelMap(columns, _headings(spans), {name: rows for name, rows in sections.items() if rows})


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


def _holders(modules: Iterable[str]) -> set[str]:
    """Return the modules that hold a list of layers, such as `model`. The map opens them."""
    holders: set[str] = set()
    for names in (module.split(".") for module in modules):
        first_index = next((at for at, name in enumerate(names) if name.isdigit()), 0)
        holders.update(".".join(names[:count]) for count in range(1, first_index + 1))
    return holders


def _unit(module: str, holders: set[str]) -> str:
    prefixes = itertools.accumulate(module.split("."), lambda path, name: f"{path}.{name}")
    return next((prefix for prefix in prefixes if prefix not in holders), module) or "(top)"


def _by_label(parts: Iterable[Part]) -> dict[str, list[Part]]:
    """Group parts by label. Past the most that fit, the smallest are taken together."""
    groups = grouped(parts, lambda part: part.label)
    rest = sorted(groups, key=lambda label: -sum(part.ops for part in groups[label]))[_MOST_ROWS - 1 :]
    if len(rest) > 1:
        groups[f"{len(rest)} others"] = [part for label in rest for part in groups.pop(label)]
    return groups


def _spans(units: list[str]) -> list[list[str]]:
    """Return the units of each column. Only a long run of one kind is taken in steps."""
    step = max(math.ceil(len(units) / _MOST_COLUMNS), 1)
    runs = [list(run) for _, run in itertools.groupby(units, key=lambda unit: _split(unit)[0])]
    steps = [step if len(run) > _SHORT_RUN else 1 for run in runs]
    return [run[at : at + own] for run, own in zip(runs, steps, strict=True) for at in range(0, len(run), own)]


def _split(unit: str) -> tuple[str, str]:
    """Return the list that a layer is in, or nothing for another module, and its last name."""
    parent, _, name = unit.rpartition(".")
    return (parent or " ", name) if name.isdigit() else ("", name)


def _headings(spans: list[list[str]]) -> list[tuple[str, list[str]]]:
    runs = itertools.groupby((_split(span[0]) for span in spans), key=lambda names: names[0])
    return [(parent, [name for _, name in run]) for parent, run in runs]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
