"""What is to be timed, and what was measured."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from pathlib import Path

from fxgraft.cli.options import CompilerName, ModelOptions

OURS = "fxgraft"


class Peer(str, enum.Enum):
    eager = "eager"
    stock = "stock"
    freezing = "freezing"
    """Stock Inductor with the weights as constants."""
    backend = "backend"
    """Our backend under plain `torch.compile`."""


@dataclass(frozen=True)
class Job:
    model: str | None
    options: ModelOptions
    rules: Path | None
    compiler: CompilerName
    new_tokens: int | None
    """Set if a call is one of `generate`."""


@dataclass
class Figures:
    """The figures are seconds and bytes, with one entry for each measurement."""

    cold: list[float] = field(default_factory=list)
    warm: list[float] = field(default_factory=list)
    call: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    """The peak of each cold start's process, or on a GPU that of its tensors."""


@dataclass
class Gain:
    """A gain holds the seconds a call, with all of the backend and without one part of it, in alternating turns."""

    name: str
    sites: int
    whole: list[float] = field(default_factory=list)
    without: list[float] = field(default_factory=list)


@dataclass
class Measurements:
    subject: str
    tokens: int | None
    """Those that one call generates, over the batch."""
    figures: dict[str, Figures]
    gains: list[Gain] = field(default_factory=list)
