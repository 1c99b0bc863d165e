"""What went wrong inside the compile, and which of it came first."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fxgraft.observer import Where
from fxgraft.report.records import Blame
from fxgraft.testing import repro

log = logging.getLogger(__name__)

Writer = Callable[[str], str]
"""Makes the script for a finding, given its title."""


@dataclass(frozen=True)
class Finding:
    name: str
    culprit: str
    """As a sentence names it: `The rule rms_norm`."""
    where: Where
    reason: str

    def __str__(self) -> str:
        return f"{self.culprit} is wrong{f' at {self.where}' if self.where != Where() else ''}: {self.reason}"


class Findings:
    """Each step of the compile takes a `number`, in order. Values are kept only for the earliest that is wrong."""

    def __init__(self) -> None:
        self.number = itertools.count().__next__
        self._found: dict[int, Finding] = {}
        self._writer: Writer | None = None

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, number: int, finding: Finding, prepare: Callable[[], Writer]) -> None:
        if number not in self._found:
            self._found[number] = finding
            if number == min(self._found):
                self._writer = prepare()

    def sentences(self) -> list[str]:
        """One for each culprit."""
        found = [self._found[number] for number in sorted(self._found)]
        counts, first = Counter(each.name for each in found), {each.name: each for each in reversed(found)}
        return [
            f"{first[name]}{f' (and in {count - 1} more places)' if count > 1 else ''}"
            for name, count in counts.items()
        ]

    def blame(self) -> Blame | None:
        if self._writer is None:
            return None
        first = self._found[min(self._found)]
        try:
            script = "" if repro.TRYING.get() else self._writer(str(first))
        except Exception:  # The verdict must not be lost with the script.
            log.warning("No script could be made for: %s", first, exc_info=True)
            script = ""
        script = script or repro.in_words(str(first), "The fault could not be cut out of the model.")
        return Blame(first.name, first.where, first.reason, script)
