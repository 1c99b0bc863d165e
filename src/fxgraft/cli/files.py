"""The user's own Python files: rules, and functions that build a model."""

from __future__ import annotations

import importlib.util
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fxgraft.cli.errors import UsageError, at_users_line

if TYPE_CHECKING:
    from fxgraft.rewrite import Pass


def load_rules(path: Path) -> list[Pass]:
    """Return the passes that a file lists in `RULES`."""
    from fxgraft.rewrite import name_passes

    module = import_file(path)
    if not hasattr(module, "RULES"):
        raise UsageError(f"{path} has no RULES: list its passes as RULES = [...]")
    try:
        return list(name_passes(module.RULES).values())
    except TypeError as error:
        raise UsageError(f"RULES in {path} must be a list of passes. {error}") from None


def import_file(path: Path) -> ModuleType:
    """Run a file once, as a module that can import the files beside it."""
    require_file(path)
    file = path.resolve()
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    name = next(name for name in _names_for(file) if _file_of(name) in (None, str(file)))
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with users_code(path):
                # Cached bytecode would hide an edit made within a second of the last run.
                exec(loader.source_to_code(file.read_bytes(), str(file)), vars(module))
        except UsageError:
            del sys.modules[name]
            raise
    return sys.modules[name]


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path} is a folder, not a file" if path.is_dir() else f"No such file: {path}")


@contextmanager
def users_code(path: Path) -> Iterator[None]:
    """Turn an error into a `UsageError` that shows the user's line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(at_users_line(error, path)) from error


def _names_for(file: Path) -> Iterator[str]:
    """Yield module names for a file: its own first, so that a sibling which imports it gets the same module."""
    if file.stem.isidentifier():
        yield file.stem
    yield from (f"fxgraft_file_{count}" for count in itertools.count())


def _file_of(name: str) -> str | None:
    if name in sys.modules:
        return str(getattr(sys.modules[name], "__file__", ""))
    spec = importlib.util.find_spec(name)
    return None if spec is None else str(spec.origin)
