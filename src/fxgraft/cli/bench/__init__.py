"""`fxgraft bench`."""

import dataclasses
import json
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from fxgraft.cli import options as shared
from fxgraft.cli.bench import runs, tables
from fxgraft.cli.bench.job import Job, Peer
from fxgraft.cli.errors import UsageError, require_cache_settings
from fxgraft.cli.options import CompilerName, ModelOptions
from fxgraft.cli.progress import progress


@shared.with_model_options
def bench(
    options: ModelOptions,
    model: shared.ModelArgument = None,
    rules: shared.RulesOption = None,
    against: Annotated[
        list[Peer] | None, Option(help="What to time beside fg.compile; repeat it for more. Default: eager and stock.")
    ] = None,
    generate: Annotated[bool, Option("--generate", help="Time greedy generation with a static cache.")] = False,
    tokens: Annotated[int | None, Option(min=1, help="New tokens for --generate. Default: 32.")] = None,
    each_rule: Annotated[bool, Option("--each-rule", help="Also time a call with each rule left out.")] = False,
    starts: Annotated[int, Option(min=1, help="Cold and warm starts of each, in a new process every time.")] = 2,
    rounds: Annotated[int, Option(min=1, help="Turns that each takes at being called.")] = 15,
    as_json: Annotated[bool, Option("--json", help="Print every measurement as JSON, and nothing else.")] = False,
    compiler: shared.CompilerOption = CompilerName.inductor,
) -> None:
    """Time the cold start, the warm start and a call, and measure peak memory, beside eager and stock torch.compile."""
    job = Job(model, options, rules, compiler, (tokens or 32) if generate else None)
    with progress() as step:
        require_cache_settings()
        if tokens and not generate:
            raise UsageError("--tokens needs --generate; --length sets the tokens of a plain call")
        if compiler is CompilerName.eager and against is None:
            against = [Peer.eager]
        result = runs.measure(job, against or [Peer.eager, Peer.stock], starts, rounds, each_rule, step)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console(width=max(Console().width, 100)).print(*tables.render(result), markup=False, highlight=False)
