"""The public record of how one version of a model came to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fxgraft.capture.reuse.layer_reuse import Tally
from fxgraft.observer import GraphBreak


@dataclass(frozen=True)
class Start:
    """Tells how one version of the model came to run: from the cache, which is `warm`, or by a capture."""

    warm: bool
    misses: Sequence[str] = ()
    """Why no stored capture was used."""
    not_stored: str | None = None
    """Why this capture is not in the cache."""
    layers: Mapping[str, Tally] = field(default_factory=dict)
    """For each class of module that was called more than once."""
    no_shortcuts: str | None = None
    """Why layer reuse and the warm start were both off."""
    eager: str | None = None
    """Why the model runs eagerly, with no rule applied."""
    part: str = ""
    """The path of the submodule that was compiled, if a method such as `generate` called one directly."""
    background: bool = False
    """Whether it was captured and compiled behind eager calls."""
    not_general: str | None = None
    """What a capture for all sizes raised, if a step of such a method had to be captured for fewer."""
    graph_breaks: Sequence[GraphBreak] = ()
    """Those that the call met, each with its `where` and `reason`."""

    @property
    def outcome(self) -> str:
        if self.warm:
            return "warm start"
        if self.eager:
            return f"runs eagerly, because {self.eager}"
        if self.no_shortcuts:
            return f"captured with no layer reused and nothing stored, because {self.no_shortcuts}"
        text = "captured in the background" if self.background else "captured"
        text += f", because {'; '.join(dict.fromkeys(self.misses))}" if self.misses else ""
        text += f". Not for all sizes, because that raised {self.not_general}" if self.not_general else ""
        return f"{text}. Not stored, because {self.not_stored}" if self.not_stored else text

    def __str__(self) -> str:
        lines = [
            f"  {name}: {tally.traced} traced, {tally.reused} reused"
            + (f" ({tally.reason})" if tally.traced > 1 and tally.reason else "")
            for name, tally in self.layers.items()
        ]
        lines += [f"  {found}" for found in self.graph_breaks]
        return "\n".join([f"{self.part}: {self.outcome}" if self.part else self.outcome, *lines])
