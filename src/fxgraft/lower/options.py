"""The user's say in lowering."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from fxgraft._torch.operators import OpOverload
from fxgraft._torch.tracing import Dialect
from fxgraft.graph import OpSet
from fxgraft.graph.names import OpName
from fxgraft.lower.dialects import DEFAULT


class Lowering:
    """`preserve` names composite ops that stay one node."""

    def __init__(self, preserve: Iterable[OpName] = ()) -> None:
        self.preserve = OpSet(preserve)

    def dialect(self) -> Dialect:
        """How the model, patterns and replacements are traced."""
        return Dialect(whole=DEFAULT.whole | self.preserve.overloads)

    def opens(self, op: OpOverload) -> bool:
        """Whether `op` is decomposed, so that no default rule should bring it in."""
        return op in DEFAULT.whole and op not in self.dialect().whole

    def after_passes(self, module: fx.GraphModule) -> None:
        """Edit the functional graph that the last pass left."""
