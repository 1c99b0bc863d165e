"""What the library's patterns have in common."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import Pattern, Spelling


class LibraryPattern(Pattern):
    """A library pattern traces few of its spellings, as tracing all would take a second of each cold start.

    Each entry of `hints` is an op, then ops that it reads. Every spelling but torch's fused ones has one of them.
    """

    built_in = True

    def __init__(
        self,
        name: str,
        spellings: Sequence[Callable[..., Any] | Spelling],
        example: Sequence[Any],
        hints: Sequence[tuple[str, ...]] = (),
    ) -> None:
        super().__init__(*spellings, example=example, name=name, any_rounding=True)
        self.hints = hints
        self.optional = [name for name in self.parameters if name.endswith(("bias", "mask", "norm_weight"))]

    def document(self, meaning: str) -> None:
        """Set what `help()` shows for this pattern."""
        self.__doc__ = (
            f"`{self.name}({', '.join(self.parameters)})` {meaning}\n\n"
            f">>> rule = fg.Rule(fg.patterns.{self.name}, lambda *args: fg.patterns.{self.name}(*args))"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"fxgraft.patterns:{self.name}",)

    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        has = functools.cache(lambda ops: bool(index.readers(ops[0], ops[1:])))
        spelled = not self.hints or any(map(has, self.hints))
        likely = [spelling for spelling in self.spellings if spelled or spelling.fused]
        return [spelling for spelling in likely if all(map(has, spelling.needs))]
