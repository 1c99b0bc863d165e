"""The `fxgraft` command. Nothing here imports torch until a command runs."""

import gc

import typer

from fxgraft.cli import bench, cache, check
from fxgraft.cli.errors import Commands

app = typer.Typer(
    cls=Commands,
    help="Graft kernels into models under torch.compile, and check that they are right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)
app.command()(check.check)
app.command()(bench.bench)
app.command()(cache.cache)


def main() -> None:
    try:
        app()
    finally:
        gc.freeze()  # Python would walk all of torch's objects several times as it ends.
