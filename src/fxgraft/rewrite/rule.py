"""A pattern with its replacement."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxgraft._torch import fakes
from fxgraft.errors import headline
from fxgraft.lower.tracing import DEFAULT, trace
from fxgraft.rewrite.pattern import Pattern, RuleParts, by_position, check_same_parameters
from fxgraft.rewrite.runner import run_passes
from fxgraft.rewrite.selection import Selection
from fxgraft.rewrite.skeleton import Malformed


class Rule(RuleParts):
    """A rule is a pass that puts `replacement` wherever a graph computes `pattern`.

    Args:
        pattern: A function or a `Pattern`. It returns one tensor or several, or mutates its parameters.
        replacement: A function or an op with the same parameters.
        example: Arguments to trace the pattern with, as for `Pattern`.
        when: A function of the same parameters, as fake tensors and real numbers, that says whether to fire.
        name: The rule's name in reports. By default it is the pattern's.
        only, skip: Globs over module paths, such as `"*.mlp.*"` or `"lm_head"`, that choose where it may fire.
        tolerance: Makes it lossy: at a site, the root mean square of the error may be this share of the result's.
        required: Whether a call that would run without it raises `fg.RequiredRuleError`.

    >>> backend = fg.Backend([fg.Rule(lambda x: x * x.sigmoid(), lambda x: torch.nn.functional.silu(x), name="silu")])
    """

    def __init__(
        self,
        pattern: Pattern | Callable[..., Any],
        replacement: Callable[..., Any],
        *,
        example: Sequence[Any] | None = None,
        when: Callable[..., Any] | None = None,
        name: str | None = None,
        only: Iterable[str] | None = None,
        skip: Iterable[str] | None = None,
        tolerance: float | None = None,
        required: bool = False,
    ) -> None:
        if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, (int, float))):
            raise TypeError(f"tolerance must be a share of the result, such as 0.03, not {tolerance!r}")
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance must be a finite number that is not negative, not {tolerance!r}")
        if not isinstance(required, bool):
            raise TypeError(f"required must be True or False, not {required!r}")
        self.selection, self.tolerance, self.required = Selection.of(only, skip), tolerance or None, required
        self.pattern = pattern if isinstance(pattern, Pattern) else Pattern(pattern, example=example, name=name)
        with_example = self.pattern if example is None else Pattern(self.pattern.function, example=example)
        self.example = with_example.example
        self.replacement, self.when = replacement, when
        self.name = name or self.pattern.name
        check_same_parameters(self.name, self.pattern.parameters, replacement, "the replacement")
        if when is not None:
            check_same_parameters(self.name, self.pattern.parameters, when, "`when`")
        if not self.built_in:
            self._check_pattern()
            self._check_replacement(chosen_example=example is not None)

    def __call__(self, graph: fx.Graph | fx.GraphModule) -> int:
        """Rewrite a lowered graph, whose nodes have fake values. Return the number of sites."""
        sites = run_passes({self.name: self}, graph.graph if isinstance(graph, fx.GraphModule) else graph)
        if isinstance(graph, fx.GraphModule):
            graph.recompile()
        return sites

    def for_part(self, path: str) -> Rule:
        """Return the rule for a submodule that is compiled apart, with its globs still read from the whole model."""
        if not self.selection:
            return self
        rule = copy.copy(self)
        rule.selection = replace(self.selection, root=path)
        return rule

    def __repr__(self) -> str:
        return f"Rule({self.name!r})"

    def _check_pattern(self) -> None:
        counts = set()
        for spelling in () if self.pattern.built_in else self.pattern.spellings:
            try:
                counts.add(spelling.skeleton(self.pattern.example, DEFAULT).trace.results)
            except Malformed as error:
                raise ValueError(f"The pattern of the rule {self.name} {error}") from error.__cause__
        if len(counts) > 1:
            raise ValueError(f"The spellings of the rule {self.name} return {min(counts)} and {max(counts)} values")

    def _check_replacement(self, chosen_example: bool) -> None:
        mode = fakes.new_mode()
        args = [fakes.fresh(arg, mode) for arg in self.example]
        with fakes.running_fake(mode):
            if self.when is not None and not by_position(self.when)(*args):
                return
        try:
            results = trace(by_position(self.replacement), args, mode, DEFAULT).results
        except Exception as error:
            # A kernel need not take the shapes and dtypes of an example that its author did not choose.
            if chosen_example or isinstance(error, (NameError, AttributeError, TypeError)):
                message = f"The replacement of the rule {self.name} does not run on the example: {headline(error)}"
                raise ValueError(message) from error
            return
        wanted = self.pattern.spellings[0].skeleton(self.pattern.example, DEFAULT).trace.results
        if results != wanted:
            counts = f"the pattern returns {wanted} values and the replacement {results}"
            raise ValueError(f"In the rule {self.name}, {counts}")
