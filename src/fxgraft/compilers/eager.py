"""The compiler that runs a piece op by op."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import fx

from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.compilers.protocol import Compiler, Settings
from fxgraft.graph.codegen import PythonCode
from fxgraft.observer import Code

log = logging.getLogger(__name__)


class Eager(Compiler):
    def compile(self, module: fx.GraphModule, settings: Settings) -> Code:
        return PythonCode.of(module)


class EagerInstead:
    """Runs a piece op by op because of a `reason` that another process may not have, so it is never stored."""

    def __init__(self, module: fx.GraphModule, reason: str) -> None:
        self._code, self._reason = PythonCode.of(module), reason
        _warn(reason)

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._code(*args)

    def __reduce__(self) -> NoReturn:
        raise Unkeyable(f"it runs with the eager compiler, as {self._reason}")


@functools.cache
def _warn(reason: str) -> None:
    log.warning("%s. Until then, rewritten graphs that are not in the cache run with the eager compiler", reason)
