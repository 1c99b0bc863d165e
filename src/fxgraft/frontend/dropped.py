"""`fg.compile(drop_in_training=)`: outputs that are None in training, so that the graph need not compute them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxgraft.capture.module_calls import module_of
from fxgraft.capture.outputs import Names, has, names_of, without


@dataclasses.dataclass(frozen=True)
class Dropped:
    """Holds the outputs to drop, and the module whose mode says when."""

    names: Names
    module: nn.Module

    @staticmethod
    def of(names: Any, model: Any) -> Dropped | None:
        given = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (None,)
        if not all(type(name) in (str, int) for name in given):
            raise TypeError(f"drop_in_training must be a list of names or positions, such as ['logits'], not {names!r}")
        if not given:
            return None
        if (module := module_of(model)) is None:
            raise TypeError("drop_in_training needs a module, as a function has no training mode: return less from it")
        return Dropped(given, module)

    def left_of(self, output: Any) -> Any:
        """Drop what a captured frame has not, as when the call ran eagerly. Raise for a name that is no output."""
        if not (self.module.training and torch.is_grad_enabled()):
            return output
        for name in self.names:
            if not has(output, name):
                raise ValueError(f"drop_in_training names {name!r}, but the model returned {_described(output)}")
        return without(output, self.names)


def _described(output: Any) -> str:
    kind = type(output).__name__
    if isinstance(output, (tuple, list)) and not hasattr(output, "_fields"):
        return f"a {kind} of {len(output)}, whose items go by position"
    return f"a {kind} with {', '.join(map(str, names_of(output)))}" if names_of(output) else f"a {kind}"
