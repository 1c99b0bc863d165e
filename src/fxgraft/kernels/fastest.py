"""`fg.Fastest`: several replacements for one pattern, among which the autotuner chooses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxgraft.rewrite.pattern import Pattern, check_same_parameters


class Fastest:
    """Offers kernels for a pattern. Each distinct site gets the fastest that is right, or stays as it is.

    Give it to `Backend(tune=[...])`. It runs after all passes, before our own.

    Args:
        pattern: As for `Rule`.
        candidates: Replacements by name. One that raises `NotImplementedError` declines the site. One that calls an
            `fg.prepare` function is tried within `Backend(prepare=)`, and must beat all that do not.
        when: As for `Rule`.
        trials: A function of the site's arguments, as fake tensors, that returns the sets of arguments to time on. Only
            their dtypes, sizes and strides count. By default it is the site's own, at the sizes of the first call.

    >>> faster = fg.Fastest(fg.patterns.gelu_tanh, {"sigmoid": lambda x: x * (1.5958 * x + 0.0713548 * x**3).sigmoid()})
    >>> backend = fg.Backend(tune=[faster])
    """

    def __init__(
        self,
        pattern: Pattern | Callable[..., Any],
        candidates: Mapping[str, Callable[..., Any]],
        *,
        when: Callable[..., Any] | None = None,
        trials: Callable[..., Sequence[Sequence[Any]]] | None = None,
    ) -> None:
        self.pattern = pattern if isinstance(pattern, Pattern) else Pattern(pattern)
        if not isinstance(candidates, Mapping) or not candidates:
            raise TypeError(f"The candidates for {self.pattern.name} must be a dict from names to functions")
        self.candidates, self.when, self.trials = dict(candidates), when, trials
        for role, function in [*candidates.items(), ("`when`", when), ("`trials`", trials)]:
            if function is not None:
                check_same_parameters(self.pattern.name, self.pattern.parameters, function, role)

    def __repr__(self) -> str:
        return f"Fastest({self.pattern.name}, {list(self.candidates)})"
