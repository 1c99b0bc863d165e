"""The model as a row of its parts, with what happened in each."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import fx

from fxgraft.graph.source import where

if TYPE_CHECKING:
    from fxgraft.report.records import Part
    from fxgraft.report.report import Report

_MOST_COLUMNS, _MOST_ROWS, _SHORT_RUN = 40, 12, 6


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


def map_of(report: Report) -> ModelMap:
    """A column for each layer and each module beside the layers, in the order they run. Many layers share one."""
    modules = list(dict.fromkeys(where(node).module for each in report.graphs for node in _calls(each.lowered)))
    holders = _holders(modules)
    units = list(dict.fromkeys(_unit(each, holders) for each in modules))
    spans = _spans(units)
    places = {unit: at for at, span in enumerate(spans) for unit in span}

    def row(label: str, unit: str, by_module: Mapping[str, int], total: str) -> Row:
        counts = [0] * len(spans)
        for module, count in by_module.items():
            if (at := places.get(_unit(module, holders))) is not None:
                counts[at] += count
        return Row(label, unit, counts, total)

    def by_rule(places: Iterable[tuple[str, str]], unit: str) -> list[Row]:
        found: dict[str, Counter[str]] = defaultdict(Counter)
        for rule, module in places:
            found[rule][module] += 1
        return [row(rule, unit, counts, str(counts.total())) for rule, counts in found.items()]

    def by_label(parts: Iterable[Part]) -> list[Row]:
        return [
            row(label, "ops", sum((Counter(part.modules) for part in own), Counter[str]()), f"\u00d7{len(own)}")
            for label, own in _grouped(parts).items()
        ]

    sections = {
        "Sites": by_rule(((each.rule, each.where.module) for each in report.sites), "sites"),
        "Near misses": by_rule(((each.rule, each.where.module) for each in report.refusals), "near misses"),
        "Pieces": by_label(report.piece_map),
        "Blocks": by_label(report.block_map),
    }
    columns = [span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans]
    return ModelMap(columns, _headings(spans), {name: rows for name, rows in sections.items() if rows})


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


def _holders(modules: Iterable[str]) -> set[str]:
    """The modules that hold a list of layers, such as `model`. The map opens them."""
    holders: set[str] = set()
    for names in (each.split(".") for each in modules):
        first_index = next((at for at, name in enumerate(names) if name.isdigit()), 0)
        holders.update(".".join(names[:count]) for count in range(1, first_index + 1))
    return holders


def _unit(module: str, holders: set[str]) -> str:
    prefixes = itertools.accumulate(module.split("."), lambda path, name: f"{path}.{name}")
    return next((each for each in prefixes if each not in holders), module) or "(top)"


def _grouped(parts: Iterable[Part]) -> dict[str, list[Part]]:
    """By label. Past the most that fit, the smallest are taken together."""
    groups: dict[str, list[Part]] = defaultdict(list)
    for part in parts:
        groups[part.label].append(part)
    rest = sorted(groups, key=lambda label: -sum(part.ops for part in groups[label]))[_MOST_ROWS - 1 :]
    if len(rest) > 1:
        groups[f"{len(rest)} others"] = [part for label in rest for part in groups.pop(label)]
    return groups


def _spans(units: list[str]) -> list[list[str]]:
    """The units of each column. Only a long run of one kind is taken in steps."""
    step = max(math.ceil(len(units) / _MOST_COLUMNS), 1)
    runs = [list(run) for _, run in itertools.groupby(units, key=lambda each: _split(each)[0])]
    steps = [step if len(run) > _SHORT_RUN else 1 for run in runs]
    return [run[at : at + own] for run, own in zip(runs, steps, strict=True) for at in range(0, len(run), own)]


def _split(unit: str) -> tuple[str, str]:
    """The list that a layer is in, or nothing for another module, and its last name."""
    parent, _, name = unit.rpartition(".")
    return (parent or " ", name) if name.isdigit() else ("", name)


def _headings(spans: list[list[str]]) -> list[tuple[str, list[str]]]:
    runs = itertools.groupby((_split(span[0]) for span in spans), key=lambda each: each[0])
    return [(parent, [name for _, name in run]) for parent, run in runs]
