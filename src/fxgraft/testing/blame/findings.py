"""What went wrong inside the compile, and which of it came first."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from fxgraft.observer import Where
from fxgraft.report.records import Blame
from fxgraft.testing import repro

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    name: str
    culprit: str
    """As a sentence names it: `The rule rms_norm`."""
    where: Where
    reason: str
    script: Callable[[str], str] | None = None
    """Makes the script, given its title. It holds the values that show the fault."""

    def __str__(self) -> str:
        return f"{self.culprit} is wrong{f' at {self.where}' if self.where != Where() else ''}: {self.reason}"


class Findings:
    """Findings are ordered by the `number` that each step of the compile takes. Only the earliest keeps its values."""

    def __init__(self) -> None:
        self.number = itertools.count().__next__
        self._found: dict[int, Finding] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, finding: Finding, number: int | None = None) -> None:
        """Keep the first finding under a number. With none, it comes after all steps so far."""
        self._found.setdefault(self.number() if number is None else number, finding)
        first = min(self._found)
        self._found = {at: found if at == first else replace(found, script=None) for at, found in self._found.items()}

    def sentences(self) -> list[str]:
        """Return a sentence for each culprit."""
        found = [self._found[number] for number in sorted(self._found)]
        counts, first = (
            Counter(finding.name for finding in found),
            {finding.name: finding for finding in reversed(found)},
        )
        return [
            f"{first[name]}{f' (and in {count - 1} more places)' if count > 1 else ''}"
            for name, count in counts.items()
        ]

    def blame(self) -> Blame | None:
        if not self._found:
            return None
        first = self._found[min(self._found)]
        try:
            script = "" if repro.TRYING.get() or first.script is None else first.script(str(first))
        except Exception:  # The verdict must not be lost with the script.
            log.warning("No script could be made for: %s", first, exc_info=True)
            script = ""
        script = script or repro.in_words(str(first), "The fault could not be cut out of the model.")
        return Blame(first.name, first.where, first.reason, script)
