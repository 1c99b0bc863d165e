"""`fxgraft check`."""

import enum
import importlib.util
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from typer import Option

import fxgraft as fg
from fxgraft.cli import files
from fxgraft.cli import options as shared
from fxgraft.cli.errors import (
    UsageError,
    at_users_line,
    require_cache_settings,
    require_recent_torch,
)
from fxgraft.cli.options import CompilerName, ModelOptions
from fxgraft.cli.progress import progress
from fxgraft.errors import headline

if TYPE_CHECKING:
    from fxgraft.cli.models import LoadedModel


class Runtime(str, enum.Enum):
    onnxruntime = "onnxruntime"


_UNFUSED = "The pieces ran op by op. Without --compiler eager, Inductor also fuses them, which takes longer to build."
_DERIVED = "Default: from eager's own rounding error."


def _tolerance(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter(f"{value} is not a finite number from 0 on.")
    return value


@shared.with_model_options
def check(
    options: ModelOptions,
    model: shared.ModelArgument = None,
    rules: shared.RulesOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as a page.")] = None,
    repro: Annotated[Path | None, Option(metavar="FILE.py", help="On a fault, write a script that shows it.")] = None,
    compiler: shared.CompilerOption = CompilerName.inductor,
    offload: Annotated[Runtime | None, Option(help="Run what this runtime supports on it.")] = None,
    dynamic: Annotated[bool, Option("--dynamic", help="Compile for any input sizes.")] = False,
    grad: Annotated[bool, Option("--grad", help="Compare gradients too.")] = False,
    rtol: Annotated[float | None, Option(callback=_tolerance, help=_DERIVED)] = None,
    atol: Annotated[float | None, Option(callback=_tolerance, help=_DERIVED)] = None,
) -> None:
    """Apply rules to a model, compile it, and compare it with eager. Exit 0: right; 1: a finding; 2: bad usage."""
    with progress() as step:
        for path in filter(None, (html, repro)):
            _require_writable(path)
        backend = backend_for(rules, compiler, offload)
        from fxgraft.cli.models import load_model

        step(f"Loading {model or 'the built-in transformer'}", logged=False)
        loaded = load_model(model, options)
        report = _run(loaded, backend, step, dynamic=dynamic or None, grad=grad, rtol=rtol, atol=atol)
        _add_idle_rules(report, backend)
        if compiler is CompilerName.eager:
            report.notes.append(_UNFUSED)
        if html is not None:
            _write(html, report.to_html)
        if repro is not None and (blame := report.blame) is not None:
            _write(repro, lambda path: path.write_text(blame.repro, encoding="utf-8"))
    _show(report, as_json)
    raise typer.Exit(0 if report.ok else 1)


def _require_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: " + ("it is a folder" if path.is_dir() else "permission denied"))


def _write(path: Path, writer: Callable[[Path], object]) -> None:
    try:
        writer(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}") from error


def backend_for(rules: Path | None, compiler: CompilerName, offload: Runtime | None) -> "fg.Backend":
    require_cache_settings()
    require_recent_torch()
    passes = None if rules is None else files.load_rules(rules)
    if offload is not None and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UsageError("--offload onnxruntime needs more packages: pip install onnx onnxruntime")
    chosen = None if offload is None else fg.Offload(fg.delegates.OnnxRuntime())
    return fg.Backend(passes, compiler=compiler.value, offload=chosen)


def _run(loaded: "LoadedModel", backend: "fg.Backend", step: Callable[..., None], **settings: object) -> "fg.Report":
    import torch

    from fxgraft.testing.session import RUNNING_EAGERLY

    steps = []

    def on_step(name: str) -> None:
        steps.append(name)
        step(name, logged=name != RUNNING_EAGERLY)

    try:
        with torch.no_grad():
            call = loaded.model, loaded.args, loaded.kwargs
            report = fg.check(*call, backend=backend, timed=True, progress=on_step, **settings)  # type: ignore[arg-type]
    except Exception as error:
        if set(steps) - {RUNNING_EAGERLY}:
            raise
        cause = at_users_line(error, loaded.file) if loaded.file else headline(error)
        raise UsageError(f"{loaded.name} cannot be checked, as it fails without compiling: {cause}") from error
    report.name = loaded.name
    return report


def _add_idle_rules(report: "fg.Report", backend: "fg.Backend") -> None:
    """Add a failure for each of the user's rules that has no site. A built-in one may well have none."""
    if any(report.graphs):
        idle = [name for name, sites in report.matches.items() if not sites]
        own = [name for name in idle if not getattr(backend.passes[name], "built_in", False)]
        report.failures += [f"The rule {name} has no site in this model" for name in own]


def _show(report: "fg.Report", as_json: bool) -> None:
    from fxgraft.report.text import render

    console = Console()
    if as_json:
        typer.echo(report.to_json())
    elif console.is_terminal:
        console.print(render(report))
    else:
        typer.echo(str(report))
