"""Logging a constant message after the graph has run, where Dynamo would break the graph for it."""

from __future__ import annotations

import functools
import logging
from typing import Any

from torch._dynamo import variables

from fxgraft.capture.checkpoints.restored_state import CHECKPOINT
from fxgraft.capture.reuse.layer_calls import is_constant

_LEVELS = ("debug", "info", "warn", "warning", "error", "critical")
"""A method that emits a message is named for its level, as is `warning_once`, which transformers adds."""


def put_off(output: Any) -> None:
    enter = output.push_tx

    def watch(tx: Any) -> None:
        tx.call_function = functools.partial(_call, tx, tx.call_function)

    def entered(tx: Any) -> None:
        enter(tx)
        watch(tx)

    watch(output.root_tx)
    output.push_tx = entered


def _call(tx: Any, call: Any, function: Any, args: Any, kwargs: Any) -> None:
    is_message = (
        _emits(function := function.realize()) and not kwargs and all(is_constant(arg.realize()) for arg in args)
    )
    if not is_message or not _runs_once(tx.output):
        return call(function, args, kwargs)
    tx.output.root_tx.debug_locals.append((function, list(args)))
    return tx.push(variables.ConstantVariable.create(None))


def _emits(function: Any) -> bool:
    if type(function) is not variables.GetAttrVariable or function.name.partition("_")[0] not in _LEVELS:
        return False
    logger = function.obj.realize()
    return isinstance(vars(logger).get("value"), logging.Logger) and logger.source is not None


def _runs_once(output: Any) -> bool:
    """Return False in a branch, a loop or a backward formula, which is traced whether or not it runs."""
    return all(tracer.description == CHECKPOINT for tracer in output.tracers[1:])
