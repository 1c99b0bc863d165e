"""The pytest plugin. It stands outside the package, and does nothing until the tests themselves import `fxgraft`."""

from __future__ import annotations

import os
import sys
import tempfile
import traceback
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pytest

_VARIABLE = "FXGRAFT_CACHE_DIR"
_own_folders: set[str] = set()


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "fxgraft: give each test an empty cache folder, and forget what it compiled"
    parser.addini("fxgraft_isolate", about, type="bool", default=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    """Isolate a test, which would else share a function's compiled code, seen sizes and recompile limit with others."""
    is_wanted = item.config.getini("fxgraft_isolate")
    with _empty_cache_folder() if is_wanted and "fxgraft" in sys.modules else nullcontext():
        yield
    if is_wanted and not sys.modules.keys().isdisjoint(("fxgraft.backend", "fxgraft.inductor")):
        sys.modules["torch"].compiler.reset()


@contextmanager
def _empty_cache_folder() -> Iterator[None]:
    """Name an empty folder unless the user has named one, and leave alone any that a fixture names meanwhile."""
    if os.environ.get(_VARIABLE):
        yield
    else:
        with tempfile.TemporaryDirectory(prefix="fxgraft-") as folder:
            os.environ[_VARIABLE] = folder
            _own_folders.add(folder)
            yield
    if os.environ.get(_VARIABLE) in _own_folders:  # This test's, or an earlier one's that a fixture has put back.
        del os.environ[_VARIABLE]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """Show, under a failure, each report that the test or its helpers held."""
    result = (yield).get_result()
    if not (result.failed and call.excinfo and hasattr(result.longrepr, "addsection")):
        return
    if "fxgraft.report.report" in sys.modules:
        from fxgraft.report.failure import sections
        from fxgraft.testing import Report

        held = [value for frame, _ in traceback.walk_tb(call.excinfo.tb) for value in frame.f_locals.values()]
        for report in {id(value): value for value in held if type(value) is Report}.values():
            for title, body in sections(report):
                result.longrepr.addsection(f"fxgraft: {title}", body)
            result.sections = [(title, kept) for title, body in result.sections if (kept := _less_torchs_trace(body))]


def _less_torchs_trace(log: str) -> str:
    """Drop the hundreds of empty lines from the logger behind `TORCH_TRACE`, which would bury the diff."""
    return "".join(line for line in log.splitlines(keepends=True) if " torch.__trace:" not in line)
