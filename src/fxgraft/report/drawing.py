"""Where the boxes and arrows of a small graph go. Data flows downwards."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field

from torch import fx

from fxgraft.graph import effects
from fxgraft.report.listing import arguments_of, result_of, title_of

_HEIGHT, _ROW, _GAP, _MARGIN = 36, 54, 14, 8
_LETTER, _SMALL_LETTER = 7.3, 6.1
"""The widths of a letter of the page's monospaced font, in a box's first and second line."""
_MOST_LETTERS = 44


@dataclass(eq=False)
class Box:
    """A box has its middle at `x`. One of no `kind` only keeps room for an arrow that passes its row."""

    kind: str = ""
    title: str = ""
    detail: str = ""
    hint: str = ""
    row: int = 0
    x: float = 0
    above: list[Box] = field(default_factory=list)
    below: list[Box] = field(default_factory=list)

    @property
    def width(self) -> float:
        return round(18 + max(len(self.title) * _LETTER, len(self.detail) * _SMALL_LETTER)) if self.kind else 0

    @property
    def y(self) -> int:
        return _MARGIN + self.row * _ROW


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[str]
    """SVG paths."""
    box_height: int = _HEIGHT


def draw(module: fx.GraphModule) -> Drawing:
    boxes, edges = _boxes(module.graph)
    routes = [_route(*edge) for edge in edges]
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in dict.fromkeys(itertools.chain(boxes, *routes)):
        rows[box.row].append(box)
    ordered = [rows[at] for at in sorted(rows)]
    for row in ordered:
        _place(row, dict.fromkeys(row, 0.0))
    for sweep, side in [(ordered[::-1], "below"), (ordered, "above")] * 2:
        for row in sweep:
            _place(row, {box: statistics.fmean(other.x for other in getattr(box, side) or [box]) for box in row})
    every = list(itertools.chain(*ordered))
    left = min((box.x - box.width / 2 for box in every), default=0) - _MARGIN
    for box in every:
        box.x = round(box.x - left)
    width = max((box.x + box.width / 2 for box in every), default=0) + _MARGIN
    return Drawing(width, max((box.y for box in every), default=0) + _HEIGHT + _MARGIN, boxes, list(map(_path, routes)))


def _boxes(graph: fx.Graph) -> tuple[list[Box], list[tuple[Box, Box]]]:
    """Return the boxes and edges. Each box sits just above its first reader, so that most arrows are short."""
    inputs = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    boxes = {node: _box(node, inputs.get(node)) for node in graph.nodes if node.users or node not in inputs}
    for node in reversed(boxes):
        boxes[node].row = min((boxes[user].row - 1 for user in node.users), default=-(node.op != "output"))
    top = min(box.row for box in boxes.values())
    for box in boxes.values():
        box.row -= top
    return list(boxes.values()), [
        (boxes[source], box) for node, box in boxes.items() for source in node.all_input_nodes
    ]


def _box(node: fx.Node, position: int | None) -> Box:
    if node.op == "output":
        kind, title, detail = "end", "result", ", ".join(map(result_of, node.all_input_nodes))
    elif node.op in ("placeholder", "get_attr"):
        kind, title, detail = "end", "constant" if position is None else f"input {position}", result_of(node)
    else:
        constants = (
            ", ".join(arguments_of(node, constants_only=True)).replace("torch.", "").replace(str(sys.maxsize), "end")
        )
        kind = "custom" if effects.is_custom(node) else "op"
        title, detail = title_of(node) + (f"({constants})" if constants else ""), result_of(node)
    return Box(kind, _cut(title), _cut(detail), f"{title}\n{detail}")


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 1] + "…"


def _route(source: Box, reader: Box) -> list[Box]:
    route = [source, *(Box(row=row) for row in range(source.row + 1, reader.row)), reader]
    for upper, lower in itertools.pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _place(row: list[Box], wanted: dict[Box, float]) -> None:
    """Put the boxes as near to where each is `wanted` as they fit side by side."""
    row.sort(key=wanted.__getitem__)
    row[0].x = wanted[row[0]]
    for left, box in itertools.pairwise(row):
        box.x = max(wanted[box], left.x + (left.width + box.width) / 2 + _GAP)
    shift = statistics.fmean(box.x - wanted[box] for box in row)
    for box in row:
        box.x -= shift


def _path(route: list[Box]) -> str:
    def port(box: Box, other: Box) -> int:
        reach = max(box.width / 2 - 14, 0)
        return round(box.x + max(-reach, min(reach, (other.x - box.x) * 0.6)))

    path = ""
    for upper, lower in itertools.pairwise(route):
        start, end, top = port(upper, lower), port(lower, upper), upper.y + _HEIGHT
        path += f"{'L' if path else 'M'}{start} {top}C{start} {top + 9} {end} {lower.y - 12} {end} {lower.y - 3}"
    return path
