"""A report as one HTML file that needs nothing else. The template escapes all that it is given."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import PurePath
from typing import Any

import jinja2

from fxgraft.observer import Where
from fxgraft.report import text
from fxgraft.report.data import ReportData
from fxgraft.report.drawing import Drawing, draw
from fxgraft.report.listing import changes, result_of
from fxgraft.report.model_map import grouped, map_of
from fxgraft.report.records import SiteRecord


@dataclass(frozen=True)
class Line:
    """This is one line of source, with the modules in which it ran."""

    where: Where
    modules: list[str]
    count: int


@dataclass(frozen=True)
class DistinctSite:
    inputs: str
    count: int
    lines: list[Line]
    before: Drawing
    after: Drawing
    is_blamed: bool


def to_html(report: ReportData) -> str:
    files = resources.files(__package__) / "assets"
    template, style, script = (
        (files / name).read_text(encoding="utf-8") for name in ("page.jinja", "page.css", "page.js")
    )
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"duration": text.duration, "cost": text.cost, "file_name": lambda path: PurePath(path).name}
    by_rule = grouped(report.sites, lambda site: site.rule)
    refusals = grouped(report.refusals, lambda refusal: (refusal.rule, refusal.reason))
    causes = grouped((cause for block in report.blocks for cause in block.causes), lambda cause: (cause.op, cause.why))
    return environment.from_string(template).render(
        report=report,
        facts=list(text.facts(report)),
        map=map_of(report),
        sites={rule: _distinct(own, report) for rule, own in by_rule.items()},
        passes=list(changes(report, skip=report.matches)),
        refusals={key: _lines(own) for key, own in refusals.items()},
        kept={key: _lines(own) for key, own in causes.items()},
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _distinct(sites: list[SiteRecord], report: ReportData) -> list[DistinctSite]:
    blamed = report.blame and (report.blame.name, report.blame.where)
    return [
        DistinctSite(
            ", ".join(map(result_of, before.graph.find_nodes(op="placeholder"))),
            len(own),
            _lines(own),
            draw(before),
            draw(own[0].after),
            any((site.rule, site.where) == blamed for site in own),
        )
        for before, own in grouped(sites, lambda site: site.before).items()
    ]


def _lines(items: Iterable[Any]) -> list[Line]:
    places = grouped((item.where for item in items), lambda place: (place.file, place.line))
    return [
        Line(own[0], list(dict.fromkeys(place.module for place in own if place.module)), len(own))
        for own in places.values()
    ]
