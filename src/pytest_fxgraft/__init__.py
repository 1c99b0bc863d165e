"""The pytest plugin. It stands outside the package, and does nothing until the tests themselves import `fxgraft`."""

from __future__ import annotations

import os
import sys
import tempfile
import traceback
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "fxgraft: give each test an empty cache folder, and forget what it compiled"
    parser.addini("fxgraft_isolate", about, type="bool", default=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    """Otherwise tests of one function share its compiled code, the sizes it has seen, and its recompile limit."""
    is_wanted = item.config.getini("fxgraft_isolate")
    if is_wanted and "fxgraft" in sys.modules and not os.environ.get("FXGRAFT_CACHE_DIR"):
        with tempfile.TemporaryDirectory(prefix="fxgraft-") as folder, pytest.MonkeyPatch.context() as patch:
            patch.setenv("FXGRAFT_CACHE_DIR", folder)
            yield
    else:
        yield
    if is_wanted and not sys.modules.keys().isdisjoint(("fxgraft.backend", "fxgraft.inductor")):
        sys.modules["torch"].compiler.reset()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """Under a failure, show each report that the test or its helpers held."""
    result = (yield).get_result()
    if not (result.failed and call.excinfo and hasattr(result.longrepr, "addsection")):
        return
    if "fxgraft.testing.report" in sys.modules:
        from fxgraft.report.failure import sections
        from fxgraft.testing import Report

        held = [each for frame, _ in traceback.walk_tb(call.excinfo.tb) for each in frame.f_locals.values()]
        for report in {id(each): each for each in held if type(each) is Report}.values():
            for title, body in sections(report):
                result.longrepr.addsection(f"fxgraft: {title}", body)
            result.sections = [(title, kept) for title, body in result.sections if (kept := _less_torchs_trace(body))]


def _less_torchs_trace(log: str) -> str:
    """pytest captures hundreds of empty lines from the logger behind `TORCH_TRACE`, which would bury the diff."""
    return "".join(line for line in log.splitlines(keepends=True) if " torch.__trace:" not in line)
