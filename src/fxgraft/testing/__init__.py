"""Checks that a pass fired and was right.

Names are imported on first use, so that `check_op` and the assertions do not need the backend, or the torch it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxgraft.report.records import Blame, GraphRecord
    from fxgraft.report.report import Report
    from fxgraft.report.verdict import Verdict
    from fxgraft.testing.checker import check
    from fxgraft.testing.op_check import check_op
    from fxgraft.testing.rule_check import check_rule
    from fxgraft.testing.values.nested import assert_same, assert_same_structure

__all__ = [
    "Blame",
    "GraphRecord",
    "Report",
    "Verdict",
    "assert_same",
    "assert_same_structure",
    "check",
    "check_op",
    "check_rule",
]

_HOMES = {
    "Blame": "report.records",
    "GraphRecord": "report.records",
    "Report": "report.report",
    "Verdict": "report.verdict",
    "assert_same": "testing.values.nested",
    "assert_same_structure": "testing.values.nested",
    "check": "testing.checker",
    "check_op": "testing.op_check",
    "check_rule": "testing.rule_check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"fxgraft.{_HOMES[name]}"), name)
