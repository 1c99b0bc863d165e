"""The higher-precision run against which rounding is judged."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fxgraft._torch.operators import OpOverload
from fxgraft._torch.precision import Widened
from fxgraft.ops.definition import lookup

log = logging.getLogger(__name__)


def in_float64() -> AbstractContextManager[object]:
    return Widened(_reference)


@contextmanager
def if_possible() -> Iterator[None]:
    """Not every program runs in float64. One that does not ends the block quietly, and tolerances then go by dtype."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception:
        log.info("There is no float64 run", exc_info=True)


def _reference(overload: OpOverload) -> Callable[..., Any] | None:
    op = lookup(overload)
    if op is None or any(each.function is op.reference for each in op.kernels):
        return None
    return lambda *args, **kwargs: op.schema.call(op.reference, op.schema.values(args, kwargs))
