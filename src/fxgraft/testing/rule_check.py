"""`fg.check_rule`: a pattern against its replacement, with no model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.graph.values import describe, signature
from fxgraft.lower.tracing import DEFAULT, Trace, trace
from fxgraft.report.verdict import Verdict
from fxgraft.rewrite import Rule
from fxgraft.rewrite.pattern import by_position
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.variations import Variation, variations

_MOST_FAILURES = 10


def check_rule(rule: Rule, *, rtol: float | None = None, atol: float | None = None) -> Verdict:
    """Try a rule in other dtypes, ranks, sizes, strides and constants, and on edge values, and return a `Verdict`.

    Arguments on which the rule would not fire are left out: `when` says no, or either side cannot be traced. A
    lossy rule is judged by its `tolerance`, on finite values.

    Args:
        rule: An `fg.Rule`, whose example is varied.
        rtol, atol: As in `torch.allclose`. With neither, the tolerance comes from the pattern's own error.

    Example:
        >>> fg.check_rule(fg.Rule(lambda x: x + x, lambda x: x * 2)).assert_ok()
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"check_rule takes an fg.Rule, not {rule!r}")
    sides, tolerance = _Sides(rule), Tolerance(rtol, atol).lossy(rule.tolerance)
    failures, tried = [], 0
    with seeded(0):
        for variation in variations(rule.example, list(map(rule.pattern.parameters.index, rule.pattern.optional))):
            if rule.tolerance and not _is_fair_to_lossy(variation):
                continue
            for trial in sides.trials(variation):
                tried += 1
                if (fault := trial.fault(tolerance)) and not (variation.is_edge and _overflows(trial)):
                    shown = ", ".join(map(describe, variation.args))
                    failures.append(f"The rule {rule.name} is wrong for ({shown}){variation.label}: {fault.sentence}")
    if not tried:
        return Verdict([f"The rule {rule.name} was not tried, as it fires on no form of its example: {sides.why_not}"])
    failures = list(dict.fromkeys(failures))
    more = len(failures) - _MOST_FAILURES
    return Verdict(failures[:_MOST_FAILURES] + ([f"It is wrong in {more} more trials"] if more > 0 else []))


class _Sides:
    """This traces the pattern's spellings and the replacement once for each kind of arguments."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        plain = [
            spelling
            for spelling in rule.pattern.spellings
            if not (spelling.arguments or spelling.finish or spelling.applies)
        ]
        self._spellings = [spelling.function for spelling in plain] or [rule.pattern.function]
        self._traced: dict[Any, tuple[fx.GraphModule, fx.GraphModule] | None] = {}
        self.why_not = "`when` says no"

    def trials(self, variation: Variation) -> list[Trial]:
        spellings = self._spellings if variation.is_example else self._spellings[:1]
        pairs = [self._pair(spelling, variation.args) for spelling in spellings]
        return [Trial(*pair, [arg for arg in variation.args if isinstance(arg, Tensor)]) for pair in pairs if pair]

    def _pair(self, spelling: Callable[..., Any], args: Sequence[Any]) -> tuple[fx.GraphModule, fx.GraphModule] | None:
        key = spelling, signature(tuple(args))
        if key not in self._traced:
            try:
                self._traced[key] = self._trace(spelling, args)
            except Exception as error:
                self._traced[key], self.why_not = None, headline(error)
        return self._traced[key]

    def _trace(self, spelling: Callable[..., Any], args: Sequence[Any]) -> tuple[fx.GraphModule, fx.GraphModule] | None:
        mode, rule = fakes.new_mode(), self._rule
        with fakes.running_fake(mode):
            if rule.when is not None and not by_position(rule.when)(*(fakes.fresh(arg, mode) for arg in args)):
                return None
        before, after = (
            trace(by_position(function), [fakes.fresh(arg, mode) for arg in args], mode, DEFAULT)
            for function in (spelling, rule.replacement)
        )
        return _with_writes(before, before.written), _with_writes(after, before.written)


def _with_writes(traced: Trace, written: Sequence[int]) -> fx.GraphModule:
    """Return a module that gives the results and the arguments that the pattern mutates. A site protects others."""
    values = dict(zip(traced.inputs, traced.placeholders, strict=True))
    values.update(zip(traced.written, traced.outputs[traced.results :], strict=True))
    traced.module.graph.output_node().args = ((*traced.outputs[: traced.results], *(values[at] for at in written)),)
    return traced.module


def _is_fair_to_lossy(variation: Variation) -> bool:
    """Return False for a NaN or an infinity, which a quantiser spreads over all that shares its scale."""
    return not variation.is_edge or all(arg.isfinite().all() for arg in variation.args if isinstance(arg, Tensor))


def _overflows(trial: Trial) -> bool:
    """Return whether the pattern itself loses these values to its dtype's range, which a kernel need not copy."""
    exact = trial.precise()
    if exact is None:
        return False
    pairs = [
        (a.double(), b.double()) for a, b in zip(trial.run(trial.before), exact, strict=True) if torch.is_tensor(a)
    ]
    return any(
        not torch.equal(own.isfinite(), true.isfinite())
        or (own - true).nan_to_num(0, 0, 0).norm() > 0.1 * true.nan_to_num(0, 0, 0).norm()
        for own, true in pairs
    )
