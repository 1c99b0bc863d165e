"""Bad input, as one line and exit status 2."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from fxgraft.cache.store import Cache
from fxgraft.errors import headline
from fxgraft.runtime.collector import run_compile

_SETTINGS = ("TORCH", "PYTORCH", "TRITON")
"""How the environment variables begin that torch reads. Its errors quote a bad value, but not the variable."""


class UsageError(Exception):
    """The user asked for something that cannot be done. The message is one line."""


@contextmanager
def _usage_errors() -> Iterator[None]:
    """End the command with one line and status 2 on any error. Status 1 is kept for findings."""
    try:
        yield
    except (typer.Exit, typer.Abort, BrokenPipeError):
        raise
    except Exception as error:
        if os.environ.get("FXGRAFT_TRACEBACK") == "1":
            traceback.print_exc()
        typer.echo(f"error: {' '.join(_cause(error).split())}", err=True)
        raise typer.Exit(2) from None


class Commands(TyperGroup):
    """This group of all commands puts `_usage_errors` around the parsing of options and around each command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _usage_errors() if args else nullcontext():  # With no arguments, the help is shown by way of an error.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _usage_errors():
            return super().invoke(ctx)


def _cause(error: Exception) -> str:
    if hasattr(error, "format_message"):  # Typer's own, whose class has moved between its releases.
        return error.format_message()
    if isinstance(error, UsageError):
        return str(error)
    quoted = [
        f"{name}={value}: "
        for name, value in os.environ.items()
        if name.startswith(_SETTINGS) and value and re.search(rf"(?<![\w.]){re.escape(value)}(?!\w)", headline(error))
    ]
    return f"{''.join(quoted)}{headline(error)} (FXGRAFT_TRACEBACK=1 shows where)"


@contextmanager
def as_usage_error(*kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of these kinds, whose messages are meant for the user, into a `UsageError`."""
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from None


def require_cache_settings() -> None:
    """Refuse a bad value in the cache's environment variables."""
    with as_usage_error(ValueError):
        Cache.of(True)


def require_recent_torch() -> None:
    versions = run_compile(import_module, "fxgraft._torch.versions")
    with as_usage_error(ImportError):
        versions.require_recent()


def require_cpp_compiler(device: str | None) -> None:
    """Refuse to go on without the C++ compiler that Inductor needs on a CPU."""
    from fxgraft.compilers.inductor import config

    if (device or "cpu").startswith("cpu"):
        with as_usage_error(config.MissingCompiler):
            config.require_cpp_compiler()


def at_users_line(error: BaseException, file: Path) -> str:
    """Return the error, with the innermost line that led to it in `file` or a file beside it."""
    places = [(frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
    beside = [place for place in places if Path(place[0]).parent == file.resolve().parent]
    if not beside:
        return f"{file}: {headline(error)}"
    name, line, code = beside[-1]
    quoted = f", in `{code.strip()}`" if code else ""
    return f"{file.with_name(Path(name).name)}:{line or 1}: {headline(error)}{quoted}"
