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
    from fxgraft.testing.same import assert_same, assert_same_structure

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
    "Blame": "records",
    "GraphRecord": "records",
    "Report": "report",
    "Verdict": "verdict",
    "assert_same": "same",
    "assert_same_structure": "same",
    "check": "checker",
    "check_op": "op_check",
    "check_rule": "rule_check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
