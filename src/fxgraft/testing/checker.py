"""`fg.check`: run a function eagerly and compiled, and say what differs and why."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from fxgraft._torch import isolation
from fxgraft.backend import Backend
from fxgraft.graph.names import OpName
from fxgraft.rewrite.skeleton import first_line
from fxgraft.testing.compare import compare
from fxgraft.testing.expectations import Expectations, Expected
from fxgraft.testing.program import Call, Program
from fxgraft.testing.recorder import Recorder
from fxgraft.testing.report import Report
from fxgraft.testing.summary import nodes_after_last_pass, summarise
from fxgraft.testing.tolerance import Tolerance, worst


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
) -> Report:
    """Run `fn` eagerly and compiled, and report what fired and what differs. A finding does not raise."""
    backend = backend if isinstance(backend, Backend) else Backend()
    expectations, tolerance = Expectations(expect, forbid), Tolerance(rtol, atol)
    calls: list[Call] = [(tuple(a), dict(k or {})) for a, k in [(args, kwargs), *then]]
    program = Program(fn, calls, grad)
    expected = program.eager()
    recorder = Recorder(lambda name: None)
    config = {"fallback_random": True} | backend.inductor_config
    watched = backend.replace(observer=recorder, cache=False, inductor_config=config)
    failures, actual = [], []
    with isolation.compiled_apart(fn, watched, dynamic) as compiled, closing(program.run(compiled)) as outcomes:
        try:
            actual.extend(outcomes)
        except Exception as error:
            failures.append(f"The compiled call raised {first_line(isolation.cause_of(error))}")
    report = summarise(recorder, backend)
    measures = [
        measure
        for i, (got, want) in enumerate(zip(actual, expected, strict=False))
        for measure in compare(got, want, tolerance, lambda i=i: program.precise and program.precise[i])
    ]
    report.error = worst(measures) if measures else None
    report.missing, report.forbidden, unmet = expectations.judge(nodes_after_last_pass(recorder))
    report.failures = failures + [str(each) for each in measures if each.fault] + unmet
    if not recorder.runs and not failures:
        report.failures.append("Nothing was compiled")
    return report
