"""The outcome of a check."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Verdict:
    """What a check found wrong, each as a sentence."""

    failures: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failures

    def assert_ok(self) -> None:
        """Raise an `AssertionError` that lists the failures, if there are any."""
        __tracebackhide__ = True
        if self.failures:
            raise CheckFailed(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self.failures) or "ok"


class CheckFailed(AssertionError):
    """Raised by `assert_ok`. It carries the `verdict`, from which the pytest plugin shows more."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__("\n".join(["The check failed:", *(f"- {each}" for each in verdict.failures)]))
        self.verdict = verdict

    def __reduce__(self) -> tuple[type[CheckFailed], tuple[Verdict]]:
        return CheckFailed, (Verdict(self.verdict.failures),)
