"""The outcome of a check."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Verdict:
    """A verdict lists what a check found wrong in `failures`, each as a sentence. With none, it is `ok` and true.

    Example:
        >>> verdict = fg.check_rule(fg.Rule(lambda x: x + x, lambda x: x * 3))
        >>> verdict.ok, "is off by" in verdict.failures[0]
        (False, True)
    """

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
    """`assert_ok` raises this. It carries the `verdict`, from which the pytest plugin shows more."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__("\n".join(["The check failed:", *(f"- {failure}" for failure in verdict.failures)]))
        self.verdict = verdict

    def __reduce__(self) -> tuple[type[CheckFailed], tuple[Verdict]]:
        return CheckFailed, (Verdict(self.verdict.failures),)
