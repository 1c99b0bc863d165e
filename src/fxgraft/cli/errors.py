"""Bad input, as one line and exit status 2."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from fxgraft.errors import headline


class UsageError(Exception):
    """The user asked for something that cannot be done. The message is one line."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """End the command with status 2 on a `UsageError`."""
    try:
        yield
    except UsageError as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None


def require_recent_torch() -> None:
    from fxgraft._torch import versions

    try:
        versions.require_recent()
    except ImportError as error:
        raise UsageError(str(error)) from None


def require_cpp_compiler(device: str | None) -> None:
    """Inductor needs one on a CPU."""
    from fxgraft._torch import inductor

    try:
        if (device or "cpu").startswith("cpu"):
            inductor.require_cpp_compiler()
    except inductor.MissingCompiler as error:
        raise UsageError(str(error)) from None


def at_users_line(error: BaseException, file: Path) -> str:
    """The error, with the innermost line that led to it in `file` or a file beside it."""
    places = [(each.filename, each.lineno, each.line) for each in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
    beside = [each for each in places if Path(each[0]).parent == file.resolve().parent]
    if not beside:
        return f"{file}: {headline(error)}"
    name, line, code = beside[-1]
    return f"{file.with_name(Path(name).name)}:{line or 1}: {headline(error)}" + (
        f", in `{code.strip()}`" if code else ""
    )
