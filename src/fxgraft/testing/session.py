"""The steps of one check."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fxgraft.backend import Backend
from fxgraft.capture import isolation
from fxgraft.capture.module_calls import module_of
from fxgraft.errors import headline, is_out_of_memory
from fxgraft.graph.effects import has_other_ranks
from fxgraft.observer import Where
from fxgraft.report.records import Loss, Measure
from fxgraft.report.report import Report
from fxgraft.rewrite import PassError
from fxgraft.runtime import cuda_graphs, recordings
from fxgraft.runtime.graph_breaks import BreakWatch
from fxgraft.runtime.required import unmet
from fxgraft.testing import repro
from fxgraft.testing.blame import broken
from fxgraft.testing.blame.findings import Finding
from fxgraft.testing.break_costs import with_costs
from fxgraft.testing.calls.workload import Observation, Workload, compare
from fxgraft.testing.diagnosis import Diagnosis
from fxgraft.testing.expectations import Expectations
from fxgraft.testing.oracle import Oracle
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.evaluate import may_communicate
from fxgraft.testing.values.float64 import if_possible
from fxgraft.testing.values.randomness import SEEDS, within_chance
from fxgraft.testing.values.tolerance import Tolerance, worst
from fxgraft.testing.watch.compile_trace import CompileTrace
from fxgraft.testing.watch.delegate_hook import DelegateHook
from fxgraft.testing.watch.inspector import Inspector
from fxgraft.testing.watch.recorder import Recorder
from fxgraft.testing.watch.summary import nodes_after_last_pass, offloaded_nodes, summarise

RUNNING_EAGERLY = "Running eagerly"
_STEPS = {
    "lower": "Lowering",
    "rewrite": "Applying rules",
    "offload": "Offloading",
    "share": "Finding repeated layers",
    "tune": "Timing kernels",
    "compile": "Compiling",
}
_BLAMED_FOR = {"offload": "delegate", "tune": "compiler", "compile": "compiler"}
_CULPRITS = {"lowering": "Capture or lowering", "compiler": "The compiler", "delegate": "Offloading"}
_NOT_COMPILED = "Nothing was compiled for {}: compilation is disabled, or the function has no tensor op to capture"
_AT_LIMIT = "Dynamo reached its recompile limit"
_HIDDEN_STATE = "Two eager runs differ, so the function has state that a check cannot put back, such as an iterator"
_NO_MEMORY = "The check ran out of memory, so there is no verdict; use smaller inputs, or give rtol and atol ({})"
_MOST_DIFFERENCES = 3


class CheckRun:
    def __init__(
        self, workload: Workload, backend: Backend, tolerance: Tolerance, progress: Callable[[str], object]
    ) -> None:
        self._workload, self._backend, self._tolerance, self._progress = workload, backend, tolerance, progress
        self._inspector, self._hook = Inspector(tolerance, backend.tunes, workload.grad), DelegateHook()
        self._findings = self._inspector.findings
        passes = backend.passes | backend.post_grad_passes
        self._recorder = Recorder(passes, self._inspector, lambda stage: progress(_STEPS.get(stage, stage)))
        self._problems: list[str] = []
        self._unmet: dict[str, None] = {}
        """The failures of required rules, which keep nothing else from being checked."""
        self._differences: list[tuple[int, Measure]] = []
        self._error: BaseException | None = None

    def run(self, expectations: Expectations, offloaded: Expectations, dynamic: bool | None, timed: bool) -> Report:
        self._progress(RUNNING_EAGERLY)
        self._expected = self._workload.eager()
        watched, module = self._watched_backend(), module_of(self._workload.function)
        with isolation.compiled_apart(self._workload.function, watched, dynamic) as compiled:
            self._progress("Capturing")
            watched.start_builds(() if module is None else module.parameters())
            watch = BreakWatch()
            self._run_compiled(compiled)
            report = summarise(self._recorder, self._backend)
            report.graph_breaks, ran = watch.breaks(), list(self._recorder.runs)
            nodes, in_blocks = nodes_after_last_pass(self._recorder), offloaded_nodes(self._recorder)
            self._progress("Comparing with eager")
            with self._unless_out_of_memory():
                self._compare(report)
                self._find_cause(compiled, report)
                if not (self._findings or self._problems or self._differences or self._error):
                    self._check_replays(compiled, report)
            if timed and not (self._problems or self._error):
                self._progress("Timing calls")
                self._recorder.before_run = None
                report.call_seconds, report.eager_call_seconds = self._workload.seconds_a_call(compiled)
        if not (self._findings or self._problems or self._differences or self._error):
            with self._unless_out_of_memory():
                self._check_shortcuts(dynamic)
        self._price_breaks(report, ran)
        report.failures = [*self._findings.sentences(), *self._problems, *self._described_differences()]
        report.blame = self._findings.blame()
        if self._inspector.lossy and not (self._findings or self._problems or self._error):
            self._check_without_loss(report, dynamic)
        report.failures += self._unmet
        for missing, forbidden, failures in (expectations.judge(nodes), offloaded.judge(in_blocks)):
            report.missing += missing
            report.forbidden += forbidden
            report.failures += failures if report.graphs or self._error is None else []
        report.notes += self._tolerance.notes
        return report

    def _check_replays(self, compiled: Callable[..., Any], report: Report) -> None:
        """Make the calls twice more, as code is first run as it is, then recorded, and only then surely replayed.

        They are held to the first compiled run, which may differ from eager by what a lossy rule is allowed.
        """
        kind = cuda_graphs.kind_for(self._backend.cuda_graphs, self._backend.inductor_config)
        if kind is None or not any(cuda_graphs.gpu_of(built.record.final.graph) for built in self._recorder.built):
            return
        self._progress("Replaying CUDA graphs")
        self._recorder.before_run, before, first = None, recordings.counts["replays"], self._actual
        for _ in range(2):
            self._run_compiled(compiled)
            if self._error is not None and is_out_of_memory(self._error):
                raise self._error
            faults = [f"it raised {headline(self._error)}"] if self._error else []
            for at, (got, want) in enumerate(zip(self._actual, first, strict=False)):
                measures = [] if want.is_random else compare(self._workload, at, got, want, self._tolerance)
                faults += [f"{measure}, in {_call_name(at)}" for measure in measures if measure.fault]
            if faults:
                reason = f"{faults[0]}. An op that reads or counts on the host belongs in split_at"
                self._findings.add(Finding("CUDA graph", "The replay of a CUDA graph", Where(), reason))
                return
        if kind == "recordings" and recordings.counts["replays"] == before:
            report.notes.append("No CUDA graph was replayed, so none was checked.")

    def _price_breaks(self, report: Report, ran: Sequence[CompileTrace]) -> None:
        if not (report.graph_breaks and self._backend.rules) or self._error or has_other_ranks():
            return
        self._progress("Finding what the graph breaks cost")
        sites = [(site.rule, site.where) for trace in ran for site in trace.sites]
        try:
            report.graph_breaks = with_costs(report.graph_breaks, sites, self._workload, self._backend)
        except Exception as error:
            report.notes.append(f"What the graph breaks cost is not known, as tracing them raised {headline(error)}")

    def _check_without_loss(self, report: Report, dynamic: bool | None) -> None:
        """Hold the rest of the program to eager's results, which a lossy rule's error would hide a fault among."""
        exact = {
            field: {
                name: step for name, step in getattr(self._backend, field).items() if name not in self._inspector.lossy
            }
            for field in ("passes", "post_grad_passes")
        }
        session = CheckRun(self._workload, self._backend.replace(**exact), self._tolerance, self._progress)
        rest = session.run(Expectations((), ()), Expectations((), ()), dynamic, timed=False)
        if failures := [failure for failure in rest.failures if failure not in session._unmet]:
            report.failures, report.blame = failures, rest.blame
        elif self._differences:  # Such as a NaN, which the sites do not give for the values of an exact run.
            name = next(iter(self._inspector.lossy))
            reason = f"its sites are right one by one, but together they make {self._differences[0][1]}"
            self._findings.add(Finding(name, f"The rule {name}", Where(), reason))
            report.failures, report.blame = self._findings.sentences(), self._findings.blame()

    def _check_shortcuts(self, dynamic: bool | None) -> None:
        """Check what `fg.compile` would do, since the run so far traced every layer and used no cache."""
        self._progress("Checking layer reuse and the warm start")
        for finding in Oracle(self._workload, self._backend, dynamic, self._inspector.tolerance).faults():
            self._findings.add(finding)

    def _watched_backend(self) -> Backend:
        backend = self._backend
        return backend.replace(
            observer=self._recorder,
            cache=False,
            offload=backend.offload and self._hook.installed_in(backend.offload),
            inductor_config={"fallback_random": True} | backend.inductor_config,
        )

    def _run_compiled(self, compiled: Callable[..., Any]) -> None:
        self._actual: list[Observation] = []
        runs, inspecting = 0, 0.0
        try:
            with contextlib.closing(self._workload.run(compiled)) as observations:
                for observation in observations:
                    if len(self._recorder.runs) == runs:
                        self._problems.append(_NOT_COMPILED.format(_call_name(len(self._actual))))
                    tallies = [trace.misses(self._backend.required) for trace in self._recorder.runs[runs:]]
                    self._unmet |= dict.fromkeys(unmet(self._backend.required, tallies))
                    observation.seconds -= self._inspector.seconds - inspecting
                    runs, inspecting = len(self._recorder.runs), self._inspector.seconds
                    self._actual.append(observation)
        except isolation.FailOnRecompileLimitHit:
            self._problems.append(f"Nothing was compiled for {_call_name(len(self._actual))}: {_AT_LIMIT}")
        except Exception as error:
            self._error, self._failed_in = isolation.cause_of(error), self._recorder.unfinished

    def _compare(self, report: Report) -> None:
        if has_other_ranks():
            _ = self._workload.precise  # Every process makes the same calls, whatever its own values need.
        measures = [
            (at, measure)
            for at, (got, want) in enumerate(zip(self._actual, self._expected, strict=False))
            for measure in compare(self._workload, at, got, want, self._tolerance)
        ]
        self._differences = [(at, measure) for at, measure in measures if measure.fault]
        report.error = worst([measure for _, measure in measures]) if measures else None
        if self._inspector.lossy:
            self._allow_loss(report)
        report.first_result_seconds = self._actual[0].seconds if self._actual else None
        if self._actual:
            rest = sum(seen.seconds for seen in self._actual) - sum(report.stage_seconds.values())
            report.stage_seconds = {"capture and run": max(rest, 0), **report.stage_seconds}
        report.stage_seconds["check sites"] = self._inspector.seconds
        if self._workload.grad and not any(g is not None for seen in self._expected for g in seen.gradients.values()):
            self._problems.append("No gradient was compared: no output depends on anything that requires one")

    def _allow_loss(self, report: Report) -> None:
        """Measure what lossy rules do to the results, and judge later stages within what those rules may lose."""
        lossy, any_loss = self._inspector.lossy, self._tolerance.lossy(math.inf)
        report.losses = {name: Loss(max(own.losses, default=0.0), own.loss or 0.0) for name, own in lossy.items()}
        measures = [
            any_loss.judge(path, got.output[path], value)
            for got, want in zip(self._actual, self._expected, strict=False)
            for path, value in want.output.items()
            if isinstance(value, (Tensor, float)) and path in got.output
        ]
        if relative := [measure for measure in measures if measure.relative is not None]:
            report.error = max(relative, key=lambda measure: measure.relative or 0.0)
        self._drop_numeric_differences()
        self._inspector.tolerance = self._tolerance.lossy(max(loss.tolerance for loss in report.losses.values()))

    def _drop_numeric_differences(self) -> None:
        self._differences = [(at, measure) for at, measure in self._differences if not 0 < measure.error < math.inf]

    @contextlib.contextmanager
    def _unless_out_of_memory(self) -> Iterator[None]:
        """Make a lack of memory a failure of the check, for which nothing is blamed."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._problems.append(_NO_MEMORY.format(headline(error)))

    def _find_cause(self, compiled: Callable[..., Any], report: Report) -> None:
        error = self._error
        if error is not None and is_out_of_memory(error):
            raise error
        if isinstance(error, PassError) and error.name in self._recorder.passes and self._recorder.latest:
            self._findings.add(broken.raised(error, self._recorder.passes[error.name], self._recorder.latest))
            return
        if error is not None:
            self._problems.append(f"Compiled, {_call_name(len(self._actual))} raised {headline(error)}")
        if self._findings or not (self._differences or error or self._inspector.lossy):
            return
        if any(may_communicate(built.record.final.graph) for built in self._recorder.built):
            report.notes.append("No stage is blamed, since that takes a second run in every process.")
            return
        self._progress("Looking for the cause")
        if error is None and not self._eager_repeats():
            self._problems.append(_HIDDEN_STATE)
            self._differences = []
            return
        self._recorder.before_run = Diagnosis(self._inspector, self._backend, self._hook)
        with if_possible():  # It raises as it did the first time.
            list(self._workload.run(compiled))
        self._hook.listener = None
        if not self._findings:
            self._excuse_chance(report)
            self._excuse_rounding(report)
            self._blame_by_elimination()

    def _eager_repeats(self) -> bool:
        pairs = enumerate(zip(self._workload.eager(), self._expected, strict=True))
        measures = (compare(self._workload, at, *pair, self._tolerance) for at, pair in pairs)
        return not any(measure.fault for found in measures for measure in found)

    def _excuse_chance(self, report: Report) -> None:
        """Drop differences that another order of random draws explains, as every stage is right on equal ones."""
        if not any(seen.is_random for seen in self._expected):
            return
        draws = [self._workload.eager(seed) for seed in SEEDS]

        def is_chance(at: int, measure: Measure) -> bool:
            path = measure.path.removesuffix(" afterwards")
            values = [seen.values.get(path) for seen in (self._actual[at], *(draw[at] for draw in draws))]
            return within_chance(values[0], values[1:])

        left = [difference for difference in self._differences if not is_chance(*difference)]
        if len(left) < len(self._differences):
            report.notes.append("The compiled code draws other random numbers, so results were judged by their spread.")
            report.error = left[0][1] if left else None
        self._differences = left

    def _excuse_rounding(self, report: Report) -> None:
        if names := list(dict.fromkeys(self._inspector.only_rounds_otherwise)):
            report.notes.append(
                f"Results differ because {' and '.join(names)} rounds otherwise, and the model blows that up, as a "
                "choice of experts does. Every site is right, and so is the whole graph in float64 or with the same "
                "choices."
            )
            self._drop_numeric_differences()

    def _blame_by_elimination(self) -> None:
        if self._error is not None:
            name = _BLAMED_FOR.get(self._failed_in or "", "lowering")
            place, reason = broken.users_line(self._error), f"it raised {headline(self._error)}"
            self._problems.pop()
            self._findings.add(Finding(name, _CULPRITS[name], place, reason, self._script_for_error))
        elif self._differences and not self._inspector.lossy:
            at, measure = self._differences[0]
            path = measure.path.removesuffix(" afterwards")
            values = self._actual[at].values.get(path), self._expected[at].values.get(path)
            fault = Fault("every later stage keeps the graph's results", measure, values)
            script = partial(repro.for_values, fault, self._tolerance)
            self._findings.add(Finding("lowering", _CULPRITS["lowering"], Where(), fault.sentence, script))

    def _script_for_error(self, title: str) -> str:
        built = self._recorder.built
        if self._failed_in not in ("tune", "compile") or not built:
            return ""
        return Diagnosis(self._inspector, self._backend, self._hook).script_for_crash(title, built[-1])

    def _described_differences(self) -> list[str]:
        sentences = [
            f"Compiled, {measure}" + (f", in {_call_name(at)}" if len(self._expected) > 1 else "")
            for at, measure in self._differences
        ]
        more = len(sentences) - _MOST_DIFFERENCES
        return sentences[:_MOST_DIFFERENCES] + ([f"{more} more values differ from eager's"] if more > 0 else [])


def _call_name(index: int) -> str:
    return f"the call then[{index - 1}]" if index else "the first call"
