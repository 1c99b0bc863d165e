"""Calls whose conversion loads and runs, but does not give torch's result. They are decomposed or left in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from fxgraft._torch import fakes, operators
from fxgraft.graph import arguments
from fxgraft.graph.values import value_of

_Test = Callable[[dict[str, Any]], bool]


def _always(given: dict[str, Any]) -> bool:
    return True


_FAULTS: dict[str, tuple[_Test, str]] = {}


def _fault(names: str, what: str, test: _Test = _always) -> None:
    _FAULTS.update({f"aten::{name}": (test, what) for name in names.split()})


_fault(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
    "is wrong for a query that may attend to nothing",
)
_fault("as_strided", "ignores the strides of its input")


def fault_in(node: fx.Node) -> str | None:
    test, what = _FAULTS.get(operators.packet_name(node.target), (None, ""))  # type: ignore[arg-type]
    if test is None or not test(fakes.tree_map(value_of, arguments(node))):
        return None
    return f"the exporter's conversion {what}"
