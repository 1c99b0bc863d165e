"""`fg.check`: run a function eagerly and compiled, and say what differs and why."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fxgraft.backend import Backend
from fxgraft.graph.names import OpName
from fxgraft.report.report import Report
from fxgraft.runtime import required
from fxgraft.testing.calls.workload import Call, Workload
from fxgraft.testing.expectations import Expectations, Expected
from fxgraft.testing.session import CheckRun
from fxgraft.testing.values.tolerance import Tolerance

log = logging.getLogger(__name__)


def check(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: Backend | str | None = None,
    expect: Expected = (),
    forbid: OpName | Iterable[OpName] = (),
    rtol: float | None = None,
    atol: float | None = None,
    grad: bool = False,
    dynamic: bool | None = None,
    then: Iterable[tuple[Sequence[Any], Mapping[str, Any] | None]] = (),
    expect_offloaded: Expected = (),
    forbid_offloaded: OpName | Iterable[OpName] = (),
    timed: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Run `fn` eagerly and compiled, and return a `Report` of what fired, what differs and what is to blame.

    A finding does not raise; an error in the eager run does. The model and the inputs are left as they were.

    Args:
        fn, args, kwargs: A function or module, and one call of it, made in the caller's grad and autocast modes.
        backend: An `fg.Backend`. The default is `fg.Backend()`.
        expect, forbid: Ops that must, or must not, be there after the last pass. `expect={op: n}` gives a count.
        rtol, atol: As in `torch.allclose`. With neither, the tolerance comes from eager's own error.
        grad: Compare gradients too. If nothing requires one, the floating inputs do.
        dynamic: As for `torch.compile`.
        then: Later calls as `(args, kwargs)`. Each sees the mutations of those before it.
        expect_offloaded, forbid_offloaded: Like `expect` and `forbid`, for the blocks that run on a delegate.
        timed: Also time a call, compiled and eager.
        progress: A function that is called with the name of each step.

    Example:
        >>> backend = fg.Backend([fg.Rule(lambda x: x + x, lambda x: x * 2)], compiler="eager")
        >>> fg.check(lambda x: x + x, (torch.randn(4),), backend=backend, forbid="aten::add").assert_ok()
    """
    if not callable(fn):
        raise TypeError(f"check needs a function or a module, not a {type(fn).__name__}")
    chosen, expectations, tolerance = _backend(backend), Expectations(expect, forbid), Tolerance(rtol, atol)
    offloaded = Expectations(expect_offloaded, forbid_offloaded, offloaded=True)
    workload = Workload(fn, [_call(args, kwargs), *map(_later_call, then)], grad)
    try:
        with required.waived():
            session = CheckRun(workload, chosen, tolerance, progress or log.debug)
            report = session.run(expectations, offloaded, dynamic, timed)
    finally:
        workload.restore()
    report.name = getattr(workload.function, "__name__", type(workload.function).__name__)
    return report


def _backend(backend: object) -> Backend:
    if backend is None or backend == "fxgraft":
        return Backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"check watches an fg.Backend, not {backend!r}: write fg.Backend(passes, compiler=...)")
    return backend


def _call(args: object, kwargs: object) -> Call:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, such as (x,), not a {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict or None, not a {type(kwargs).__name__}")
    return tuple(args), dict(kwargs or {})


def _later_call(call: object) -> Call:
    if not isinstance(call, (tuple, list)) or len(call) != 2 or not isinstance(call[0], (tuple, list)):
        raise TypeError("Each call in `then` is a pair (args, kwargs), such as ((x,), {})")
    return _call(*call)
