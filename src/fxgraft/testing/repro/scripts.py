"""Putting a script together. Each is run before it is handed over, and the first that shows the fault is taken."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import edit
from fxgraft.report.records import Measure
from fxgraft.testing.repro import literals
from fxgraft.testing.repro.literals import NoSource, comment, literal
from fxgraft.testing.repro.sources import Sources
from fxgraft.testing.repro.transcript import Kernels, transcribe
from fxgraft.testing.trials.audit import Breach
from fxgraft.testing.trials.evaluate import evaluate
from fxgraft.testing.trials.trial import Fault, Subject, Trial
from fxgraft.testing.values.randomness import FIRST_SEED, seeded
from fxgraft.testing.values.tolerance import Tolerance

Expression = Callable[[Sources], str]

TRYING = ContextVar("trying", default=False)
"""Set while a script is tried out. A check inside it needs no script of its own."""

_RUN = f"""def run(function):
    given = inputs()
    torch.manual_seed({FIRST_SEED})
    return function(*given) + given  # The results, then the inputs as they are afterwards."""


def for_trial(title: str, trial: Trial, fault: Fault, tolerance: Tolerance, after: Expression | None = None) -> str:
    """`after` gives an expression that makes the faulty function from `before`, if there is one."""
    if fault.breach is not None:
        return _first_that_fails(_for_breach(title, fault.breach), AssertionError)
    raised = fault.measure is None and not fault.aliased
    return _first_that_fails(
        _for_difference(title, trial, fault, tolerance, after), Exception if raised else AssertionError
    )


def in_words(title: str, note: str) -> str:
    """For a fault that cannot be run again here."""
    return _assemble(title, Sources(), [f"{comment(note)}\nraise AssertionError({title!r})"])


def for_results(title: str, actual: Any, expected: Any, measure: Measure, tolerance: Tolerance) -> str:
    """For a fault that no graph shows."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return in_words(title, "No single graph shows the fault.")
    note = comment("The fault does not show outside the model, so these are the two results as they were recorded.")
    values = f"expected = {literal(expected)}\nactual = {literal(actual)}"
    return _assemble(title, Sources(), [f"{note}\n{values}\n{_assertion(measure, tolerance, expected)}"])


def for_broken_pass(title: str, broken: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """For a pass that raises, or leaves a graph that is not sound."""

    def script(with_pass: bool) -> str:
        sources = Sources()
        program = transcribe("program", _callable(module), inputs, sources, Kernels.OPS_INSIDE)
        note = comment("The pass does not fail the same way in a script. It failed on this program.")
        last = f"{note}\nraise AssertionError({title!r})"
        if with_pass:
            sources.imports["import fxgraft as fg"] = None
            backend = f'fg.Backend([{sources.expression(broken, "broken_pass")}], compiler="eager")'
            last = f"fg.check(program, inputs(), backend={backend}).assert_ok()"
        return _assemble(title, sources, [_inputs(inputs, literals.similar), program, last])

    def scripts() -> Iterator[str]:
        with contextlib.suppress(NoSource):
            yield script(with_pass=True)
        yield script(with_pass=False)

    return _first_that_fails(scripts(), AssertionError)


def _for_difference(
    title: str, trial: Trial, fault: Fault, tolerance: Tolerance, after: Expression | None
) -> Iterator[str]:
    for spell in (literals.similar, literals.exact):
        maker = _inputs(trial.inputs, spell)
        tried = trial.on(_made_by(maker, trial.inputs))
        found = fault if spell is literals.exact else tried.fault(tolerance)
        if found is None or found.kind != fault.kind or (spell is literals.similar and _inputs_are_related(trial)):
            continue
        ways = [(after, Kernels.SOURCE)] if after else []
        for expression, kernels in [*ways, *((None, each) for each in Kernels)]:
            with contextlib.suppress(NoSource):
                yield _comparison(title, tried, found, tolerance, maker, expression, kernels)
    if fault.measure is not None:
        yield for_results(title, *fault.values, fault.measure, tolerance)


def _comparison(
    title: str,
    trial: Trial,
    fault: Fault,
    tolerance: Tolerance,
    maker: str,
    derived: Expression | None,
    kernels: Kernels,
) -> str:
    sources = Sources()
    before = transcribe("before", _callable(trial.before), trial.inputs, sources, kernels)
    if derived is None:
        after = transcribe("after", _callable(trial.after), trial.inputs, sources, kernels)
        if not _is_faithful(_assemble("", sources, [maker, after, _RUN]), trial, fault):
            raise NoSource("after")
    else:
        after = f"after = {derived(sources)}"
    if fault.aliased:
        test = "def sharing(values):\n    places = [each.untyped_storage().data_ptr() for each in values]\n"
        test += (
            "    return [places.index(each) for each in places]\n\n\nassert sharing(run(after)) == sharing(run(before))"
        )
    elif fault.measure is None:
        test = "run(before)\nrun(after)"
    else:
        index, results = fault.index, trial.run(trial.before)
        at = index - sum(not isinstance(each, Tensor) for each in results[len(results) - len(trial.inputs) : index])
        test = f"expected, actual = run(before)[{at}], run(after)[{at}]\n"
        test += _assertion(fault.measure, tolerance, results[index])
    return _assemble(title, sources, [maker, before, after, _RUN, test])


def _is_faithful(script: str, trial: Trial, fault: Fault) -> bool:
    """Whether the script's `after` computes what the real one does, and so fails for the same reason."""
    if fault.measure is None:
        return True
    try:
        scope = _execute(script)
        with seeded(0), fakes.as_lowered():
            written = scope["run"](scope["after"])
    except Exception:
        return False
    real = trial.run(trial.after)
    outputs = len(real) - len(trial.inputs)
    real = real[:outputs] + [each for each in real[outputs:] if isinstance(each, Tensor)]
    return len(real) == len(written) and not any(
        Tolerance(0, 0).judge("", *pair).fault for pair in zip(written, real, strict=True)
    )


def _for_breach(title: str, breach: Breach) -> Iterator[str]:
    sources_of = breach.node.all_input_nodes
    module = edit.extract([breach.node], sources_of, [breach.node])
    tensors = [at for at, each in enumerate(breach.inputs) if isinstance(each, Tensor)]
    test = "given = inputs()\nresults = after(*given)\n"
    if breach.written is not None:
        at = tensors.index(breach.written)
        test += f"torch.testing.assert_close(given[{at}], inputs()[{at}], rtol=0, atol=0, equal_nan=True)"
    elif breach.aliased is not None:
        pair = f"results[{breach.aliased[0]}]", f"given[{tensors.index(breach.aliased[1])}]"
        test += "assert {}.untyped_storage().data_ptr() != {}.untyped_storage().data_ptr()".format(*pair)
    elif breach.promised is not None:
        at, name, promised = breach.promised
        real = {"shape": "list({}.shape)", "strides": "{}.stride()"}.get(name, "{}." + name).format(f"results[{at}]")
        test += f"assert str({real}) == {str(promised)!r}, {real}"
    for spell, kernels in [
        *((literals.similar, e) for e in list(Kernels)[:2]),
        *((literals.exact, e) for e in Kernels),
    ]:
        sources, maker = Sources(), _inputs(breach.inputs, spell)
        with contextlib.suppress(NoSource):
            after = transcribe("after", _callable(module), _made_by(maker, breach.inputs), sources, kernels)
            yield _assemble(title, sources, [maker, after, test])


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


def _inputs(values: Sequence[Any], spell: Callable[[Tensor], str]) -> str:
    lines = "".join(f"        {spell(each)},\n" for each in values if isinstance(each, Tensor))
    return f"def inputs():\n    torch.manual_seed(1)\n    return [\n{lines}    ]"


def _made_by(maker: str, like: Sequence[Any]) -> list[Any]:
    with seeded(0):
        made = iter(_execute(_assemble("", Sources(), [maker]))["inputs"]())
    return [next(made) if isinstance(each, Tensor) else each for each in like]


def _inputs_are_related(trial: Trial) -> bool:
    """An input that only `after` reads may stand for another, which random values would not."""
    return any(not node.users for node in trial.before.graph.find_nodes(op="placeholder"))


def _callable(subject: Subject) -> Callable[..., Any]:
    if isinstance(subject, fx.GraphModule):
        return lambda *inputs: evaluate(subject.graph, inputs)
    return subject


def _assemble(title: str, sources: Sources, parts: Sequence[str]) -> str:
    body = [*sources.definitions, *parts]
    packed = any("unpack(" in each for each in body)
    imports = [*(["import base64", "import zlib"] if packed else []), "import torch", *sources.imports]
    head = "\n".join([comment(title), *dict.fromkeys(imports), "", "aten = torch.ops.aten"])
    # Python takes the first two lines for the file's encoding if they speak of one.
    return "\n\n\n".join(["#\n#\n" * ("coding" in title) + head, *([literals.UNPACK] if packed else []), *body]) + "\n"


def _execute(script: str) -> dict[str, Any]:
    scope: dict[str, Any] = {"__name__": "fxgraft_repro"}
    path, token = list(sys.path), TRYING.set(True)
    try:
        with seeded(0), contextlib.redirect_stdout(io.StringIO()):
            exec(compile(script, "<repro>", "exec"), scope)
    finally:
        sys.path[:] = path
        TRYING.reset(token)
    return scope


def _first_that_fails(scripts: Iterator[str], wanted: type[Exception]) -> str:
    for script in scripts:
        try:
            _execute(script)
        except (NameError, ImportError, SyntaxError):
            continue
        except wanted:
            return script
        except Exception:
            continue
    return ""
