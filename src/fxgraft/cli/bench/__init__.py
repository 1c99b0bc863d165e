"""`fxgraft bench`."""

import dataclasses
import importlib.util
import json
from typing import Annotated

import typer
from rich.console import Console, Group
from typer import Option

from fxgraft.cli import options as shared
from fxgraft.cli.bench import runs, tables
from fxgraft.cli.bench.job import PACKAGES, Job, Peer
from fxgraft.cli.errors import UsageError, require_cache_settings
from fxgraft.cli.options import CompilerName, ModelOptions
from fxgraft.cli.progress import progress


@shared.with_model_options
def bench(
    options: ModelOptions,
    model: shared.ModelArgument = None,
    rules: shared.RulesOption = None,
    against: Annotated[
        list[Peer] | None,
        Option(help="What to time beside fg.compile; repeat it. Default: eager, stock, and on a GPU reduce-overhead."),
    ] = None,
    generate: Annotated[bool, Option("--generate", help="Time greedy generation with a static cache.")] = False,
    tokens: Annotated[int | None, Option(min=1, help="New tokens for --generate. Default: 32.")] = None,
    cuda_graphs: Annotated[bool, Option("--cuda-graphs", help="Give the backend cuda_graphs=True.")] = False,
    each_rule: Annotated[bool, Option("--each-rule", help="Also time a call with each rule left out.")] = False,
    starts: Annotated[int, Option(min=1, help="Cold and warm starts of each, in a new process every time.")] = 2,
    rounds: Annotated[int, Option(min=1, help="Turns that each takes at being called.")] = 15,
    as_json: Annotated[bool, Option("--json", help="Print every measurement as JSON, and nothing else.")] = False,
    compiler: shared.CompilerOption = CompilerName.inductor,
) -> None:
    """Time the cold start, the warm start and a call, and measure peak memory, beside eager and stock torch.compile."""
    job = Job(model, options, rules, compiler, (tokens or 32) if generate else None, cuda_graphs)
    with progress() as step:
        require_cache_settings()
        if tokens and not generate:
            raise UsageError("--tokens needs --generate; --length sets the tokens of a plain call")
        result = runs.measure(job, _peers(job, against), starts, rounds, each_rule, step)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console(width=max(Console().width, 100)).print(Group(*tables.render(result)), markup=False, highlight=False)


def _peers(job: Job, asked: list[Peer] | None) -> list[Peer]:
    """Return the peers to time, and refuse one that cannot be."""
    device = job.options.device or "cpu"
    if not asked:
        compiled = [Peer.stock, Peer.reduce_overhead] if device.startswith("cuda") else [Peer.stock]
        return [Peer.eager, *(compiled if job.compiler is CompilerName.inductor else [])]
    for peer in filter(PACKAGES.get, asked):
        if not device.startswith("cpu"):
            raise UsageError(f"--against {peer.value} runs on a CPU, not on {device}")
        if job.new_tokens and peer is not Peer.zentorch:
            raise UsageError(f"--against {peer.value} times one exported call, so it cannot take --generate")
        if missing := [name for name in PACKAGES[peer] if importlib.util.find_spec(name) is None]:
            raise UsageError(f"--against {peer.value} needs what is not installed: pip install {' '.join(missing)}")
    return asked
