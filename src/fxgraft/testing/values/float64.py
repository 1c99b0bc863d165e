"""The higher-precision run against which rounding is judged."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fxgraft._torch.operators import OpOverload
from fxgraft.errors import is_out_of_memory
from fxgraft.ops.definition import lookup
from fxgraft.testing.values.precision import Widened

log = logging.getLogger(__name__)


def in_float64() -> AbstractContextManager[object]:
    return Widened(_reference)


@contextmanager
def if_possible() -> Iterator[None]:
    """End the block quietly if the program cannot run in this way, as in float64. A lack of memory still raises."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.info("A run for reference is not possible", exc_info=True)


def _reference(overload: OpOverload) -> Callable[..., Any] | None:
    op = lookup(overload)
    if op is None or any(each.function is op.reference for each in op.kernels):
        return None
    return lambda *args, **kwargs: op.schema.call(op.reference, op.schema.values(args, kwargs))
