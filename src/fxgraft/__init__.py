"""Register a kernel as an op, graft it into any model under `torch.compile`, and check that it is right.

Names are imported on first use, so that importing this package does not import torch.
"""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxgraft import delegates, graph, inductor, patterns, testing
    from fxgraft.backend import Backend
    from fxgraft.errors import RequiredRuleError
    from fxgraft.frontend.compile import compile, release_weights, starts, wait, warm_up
    from fxgraft.frontend.dims import Dim
    from fxgraft.frontend.export import export
    from fxgraft.kernels.fastest import Fastest
    from fxgraft.kernels.int8.rules import int8_rules
    from fxgraft.kernels.triton_rules import triton_rules
    from fxgraft.lower.options import Lowering
    from fxgraft.observer import Block
    from fxgraft.offload import Offload
    from fxgraft.ops import Op, op
    from fxgraft.ops.prepare import prepare
    from fxgraft.passes.training import training_rules
    from fxgraft.patterns.defaults import default_rules
    from fxgraft.pieces.split import split_graph
    from fxgraft.rewrite import Pattern, Rule
    from fxgraft.testing import Report, Verdict, check, check_op, check_rule

__all__ = [
    "Backend",
    "Block",
    "Dim",
    "Fastest",
    "Lowering",
    "Offload",
    "Op",
    "Pattern",
    "Report",
    "RequiredRuleError",
    "Rule",
    "Verdict",
    "check",
    "check_op",
    "check_rule",
    "compile",
    "default_rules",
    "delegates",
    "export",
    "graph",
    "inductor",
    "int8_rules",
    "op",
    "patterns",
    "prepare",
    "release_weights",
    "split_graph",
    "starts",
    "testing",
    "training_rules",
    "triton_rules",
    "wait",
    "warm_up",
]

IMPORTED_AT = time.time()
"""A source file that changes after this may no longer be what the process runs."""

_HOMES = {
    "Backend": "backend",
    "Block": "observer",
    "Fastest": "kernels.fastest",
    "Dim": "frontend.dims",
    "Lowering": "lower.options",
    "Offload": "offload",
    "Op": "ops",
    "Pattern": "rewrite",
    "Report": "testing",
    "RequiredRuleError": "errors",
    "Rule": "rewrite",
    "Verdict": "testing",
    "check": "testing",
    "check_op": "testing",
    "check_rule": "testing",
    "compile": "frontend.compile",
    "default_rules": "patterns.defaults",
    "export": "frontend.export",
    "op": "ops",
    "prepare": "ops.prepare",
    "release_weights": "frontend.compile",
    "int8_rules": "kernels.int8.rules",
    "split_graph": "pieces.split",
    "starts": "frontend.compile",
    "wait": "frontend.compile",
    "warm_up": "frontend.compile",
    "training_rules": "passes.training",
    "triton_rules": "kernels.triton_rules",
}
_ON_ANY_TORCH = ("Op", "Verdict", "check_op", "graph", "op")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fxgraft' has no attribute {name!r}")
    module = import_module("fxgraft.runtime.collector").run_compile(_import_home, name)
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def _import_home(name: str) -> Any:
    if name not in _ON_ANY_TORCH:
        import_module("fxgraft._torch.versions").require_recent()
    return import_module(f"fxgraft.{_HOMES.get(name, name)}")


def __dir__() -> list[str]:
    return list(__all__)
