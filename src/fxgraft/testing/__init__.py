"""Checks that a pass fired and was right."""

from fxgraft.testing.checker import check
from fxgraft.testing.op_check import check_op
from fxgraft.testing.records import Blame, GraphRecord
from fxgraft.testing.report import Report
from fxgraft.testing.rule_check import check_rule
from fxgraft.testing.same import assert_same, assert_same_structure
from fxgraft.testing.verdict import Verdict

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
