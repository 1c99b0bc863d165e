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
    reduce_overhead = "reduce-overhead"
    """Stock Inductor with CUDA graphs; or `generate` as transformers compiles it, which is in that mode."""
    backend = "backend"
    """Our backend under plain `torch.compile`."""
    onnxruntime = "onnxruntime"
    openvino = "openvino"
    zentorch = "zentorch"


PACKAGES = {
    Peer.onnxruntime: ("onnxruntime", "onnx", "onnxscript"),
    Peer.openvino: ("openvino",),
    Peer.zentorch: ("zentorch",),
}
"""What each peer that is not torch's own needs. These run on a CPU."""


@dataclass(frozen=True)
class Job:
    model: str | None
    options: ModelOptions
    rules: Path | None
    compiler: CompilerName
    new_tokens: int | None
    """Set if a call is one of `generate`."""
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Subject:
    """Says what the process that first loaded the model has found."""

    title: str
    tokens: int | None
    is_on_gpu: bool
    tolerance: float | None
    """The error up to which a result is right, or None if two eager calls differ by more."""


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
    errors: dict[str, float] = field(default_factory=dict)
    """How far each result is from eager's. It is empty if eager's own results do not repeat."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why a peer has no figures: it raised, or its result is wrong."""
    not_warm: list[str] = field(default_factory=list)
    """Why fxgraft's last warm start did not load all that it ran."""
    tolerance: float | None = None
    """The error up to which a result is right."""
    best_peer: str | None = None
    """The one with the fastest call, of those that are not ours."""
