"""Putting a script together.

Drafts go from the most useful to the surest: random inputs before the real ones, and a kernel's source before the ops
that it ran, and those before the values that it gave. Each is run, and the first that shows the fault is taken.
"""

from __future__ import annotations

import contextlib
import io
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import edit
from fxgraft.report.records import Measure
from fxgraft.testing.repro.sources import NoSource, Sources, literal
from fxgraft.testing.repro.transcript import transcribe
from fxgraft.testing.trials.audit import Fault
from fxgraft.testing.trials.evaluate import may_communicate
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values.randomness import FIRST_SEED, seeded
from fxgraft.testing.values.tolerance import Tolerance

TRYING = ContextVar("trying", default=False)
"""Set while a script is tried out. A check inside it needs no script of its own."""

_IMPORTS = {"base64": "import base64", "zlib": "import zlib", "fg": "import fxgraft as fg"}
_RUN = f"""def run(function):
    given = inputs()
    torch.manual_seed({FIRST_SEED})
    return function(*given) + given  # The results, then the inputs as they are afterwards."""
_SAME_ALIASES = """def aliases(values):
    places = [value.untyped_storage().data_ptr() for value in values]
    return [places.index(place) for place in places]


assert aliases(run(after)) == aliases(run(before))"""


def for_trial(trial: Trial, fault: Fault, tolerance: Tolerance, title: str, compiler: Any = None) -> str:
    """Return a script for a trial's fault, or "". With a `compiler`, the script has that compile `before`."""
    if may_communicate(trial.before.graph):
        return in_words(title, "It takes several processes to run.")
    if (breach := fault.breach) is not None:
        module = edit.extract([breach.node], breach.node.all_input_nodes, [breach.node])
        trial = Trial(module, module, breach.inputs)
    # An input that only `after` reads may stand for another, which random values would not.
    are_related = any(not node.users for node in trial.before.graph.find_nodes(op="placeholder"))
    wanted = AssertionError if fault.measure or breach or fault.aliased else Exception
    for similar in [False] if are_related else [True, False]:
        maker = _inputs(trial.inputs, similar)
        made = iter(_execute(_assemble("", Sources(), maker))[0]["inputs"]())
        tried = trial.on([next(made) if isinstance(value, Tensor) else value for value in trial.inputs])
        found = tried.fault(tolerance) if similar and breach is None else fault
        if found is None or found.kind != fault.kind:
            continue
        for way in ["compiler"] * (compiler is not None) + ["source", "ops"] + ["values"] * bool(fault.measure):
            with contextlib.suppress(NoSource):
                sources = Sources()
                parts = _draft(tried, found, tolerance, way, sources, compiler)
                scope, error = _execute(script := _assemble(title, sources, maker, *parts))
                if _shows(error, wanted) and (way == "compiler" or _has_values_of(scope, found)):
                    return script
    return for_values(fault, tolerance, title)


def for_values(fault: Fault, tolerance: Tolerance, title: str) -> str:
    """Return a script that compares the two values of a fault as they were recorded, or "" if they are no tensors."""
    actual, expected = fault.values
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return ""
    note = _comment("The fault does not show outside the model, so these are the two results as they were recorded.")
    test = _assertion(fault.measure or Measure(""), tolerance, expected)
    return _assemble(title, Sources(), f"{note}\nexpected = {literal(expected)}\nactual = {literal(actual)}\n{test}")


def for_broken_pass(title: str, broken: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Return a script for a pass that raises, or leaves a graph that is not sound."""
    parts, sources = (_inputs(inputs, similar=True), transcribe("before", module, inputs, None)), Sources()
    with contextlib.suppress(NoSource):
        backend = f'fg.Backend([{sources.expression(broken, "broken_pass")}], compiler="eager")'
        script = _assemble(title, sources, *parts, f"fg.check(before, inputs(), backend={backend}).assert_ok()")
        if _shows(_execute(script)[1], AssertionError):
            return script
    return in_words(title, "The pass does not fail the same way in a script. It failed on this program.", *parts)


def in_words(title: str, note: str, *parts: str) -> str:
    """Return a script that only raises the description of a fault."""
    return _assemble(title, Sources(), *parts, f"{_comment(note)}\nraise AssertionError({title!r})")


def _draft(trial: Trial, fault: Fault, tolerance: Tolerance, way: str, sources: Sources, compiler: Any) -> list[str]:
    """Return what follows `inputs` in a script: the two functions, and the test that fails."""
    kernels = sources if way in ("compiler", "source") else None
    if way == "compiler":
        backend = f"fg.Backend((), compiler={sources.expression(compiler, 'compiler')}, cache=False)"
        after = [f"after = torch.compile(before, backend={backend})"]
    else:
        after = [] if way == "values" else [transcribe("after", trial.after, trial.inputs, kernels)]
    if fault.breach is not None:
        return [*after, f"given = inputs()\nresults = after(*given)\nassert {fault.breach.claim}"]
    test = _SAME_ALIASES if fault.aliased else "run(before)\nrun(after)"
    if fault.measure is not None:
        results = trial.run(trial.before)
        numbers = results[len(results) - len(trial.inputs) : fault.index]  # A script's inputs are only the tensors.
        at = fault.index - sum(not isinstance(value, Tensor) for value in numbers)
        actual = f"run(after)[{at}]" if after else f"{literal(fault.values[0])}  # As it was recorded."
        test = f"expected = run(before)[{at}]\nactual = {actual}\n"
        test += _assertion(fault.measure, tolerance, results[fault.index])
    return [transcribe("before", trial.before, trial.inputs, kernels), *after, _RUN, test]


def _shows(error: Exception | None, wanted: type[Exception]) -> bool:
    return isinstance(error, wanted) and not isinstance(error, (NameError, ImportError, SyntaxError))


def _has_values_of(scope: dict[str, Any], fault: Fault) -> bool:
    """Return whether a script compared the fault's own two values, and so failed for the same reason."""
    pairs = zip((scope.get("actual"), scope.get("expected")), fault.values, strict=True)
    known = [pair for pair in pairs if fault.measure is not None and pair[1] is not None]
    return not any(Tolerance(0, 0).judge("", *pair).fault for pair in known)


def _assertion(measure: Measure, tolerance: Tolerance, expected: Any) -> str:
    if measure.exceeded is None:
        is_float = isinstance(expected, Tensor) and (expected.is_floating_point() or expected.is_complex())
        derived = (0, measure.tolerance if is_float else 0)
        rtol, atol = (tolerance.rtol or 0, tolerance.atol or 0) if tolerance.explicit else derived
        return f"torch.testing.assert_close(actual, expected, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True)"
    kind, limit = measure.exceeded
    error = "(actual.double() - expected.double()).nan_to_num()"
    if kind == "typical":
        figure = f"{error}.square().mean().sqrt()"
    else:
        figure = f"({error} * expected).nansum().abs() / expected.double().nan_to_num(0, 0, 0).square().sum()"
    return f"error = {figure}\nassert error <= {limit:.3g}, error"


def _inputs(values: Sequence[Any], similar: bool) -> str:
    lines = "".join(f"        {literal(value, similar)},\n" for value in values if isinstance(value, Tensor))
    return f"def inputs():\n    torch.manual_seed(1)\n    return [\n{lines}    ]"


def _comment(text: str) -> str:
    shown = "".join(letter if letter.isprintable() else " " for letter in text)
    return "\n".join(f"# {line}" for line in textwrap.wrap(shown, 110, break_long_words=False, break_on_hyphens=False))


def _assemble(title: str, sources: Sources, *parts: str) -> str:
    body = "\n\n\n".join([*sources.definitions, *parts])
    imports = [line for use, line in _IMPORTS.items() if re.search(rf"\b{use}\.", body)]
    # Python takes the first two lines for the file's encoding if they speak of one.
    head = "#\n#\n" * ("coding" in title) + _comment(title)
    return "\n".join([head, "import torch", *imports, *sources.imports, "", "aten = torch.ops.aten", "", "", body, ""])


def _execute(script: str) -> tuple[dict[str, Any], Exception | None]:
    """Run a script, and return its variables and what it raised."""
    scope: dict[str, Any] = {"__name__": "fxgraft_repro"}
    path, token = list(sys.path), TRYING.set(True)
    try:
        with seeded(0), fakes.as_lowered(), contextlib.redirect_stdout(io.StringIO()):
            exec(compile(script, "<repro>", "exec"), scope)
    except Exception as error:
        return scope, error
    finally:
        sys.path[:] = path
        TRYING.reset(token)
    return scope, None
