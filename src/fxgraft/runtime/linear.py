"""Linear layers on a CPU, and the kernels that can run them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxgraft._torch import fakes
from fxgraft._torch.kernels import onednn_linear
from fxgraft.graph import arguments, edit, effects, layout
from fxgraft.graph.values import dtype_name, sizes, strides, value_of

aten = torch.ops.aten

STOCK = "aten"

Kernel = tuple[Callable[..., torch.Tensor], tuple[Any, ...]]
"""An op that takes `(x, weight, bias)`, and its further arguments."""

_SMALLEST_WEIGHT = 1 << 14
"""With fewer elements, the call costs more than the product."""
_POOL_BYTES = 72 << 20
_TRIAL_BYTES = 12 << 20
_TRIAL_ROWS = 512


class ColdWeights:
    """Weights that are not in the CPU's cache, as a model's are not when their turn comes."""

    def __init__(self) -> None:
        self._pools: dict[torch.dtype, torch.Tensor] = {}
        self._next = 0

    def take(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        count = rows * columns
        if dtype not in self._pools or self._pools[dtype].numel() < count:
            self._pools = {
                dtype: torch.full([max(_POOL_BYTES // dtype.itemsize, count)], 0.01, dtype=dtype, device="cpu")
            }
        start = self._next if self._next + count <= self._pools[dtype].numel() else 0
        self._next = -(-(start + count) // 64) * 64
        return self._pools[dtype][start : start + count].view(rows, columns)


@dataclass(frozen=True)
class LinearSite:
    """An `mm` or `addmm` whose right operand is the transpose of an input of the graph."""

    node: fx.Node
    x: fx.Node
    turned_weight: fx.Node
    bias: fx.Node | None

    @staticmethod
    def all_in(graph: fx.Graph) -> Iterator[LinearSite]:
        for node in [each for each in graph.nodes if each.target in (aten.mm.default, aten.addmm.default)]:
            given = arguments(node)
            site = LinearSite(node, *node.args[-2:], given["self"] if "beta" in given else None)  # type: ignore[arg-type, call-arg]
            if given.get("alpha", 1) == given.get("beta", 1) == 1 and site._is_plain():
                yield site

    def __str__(self) -> str:
        rows, (inner, outer) = self._rows, sizes(value_of(self.turned_weight).shape)
        bias = "" if self.bias is None else " + bias"
        return f"linear {dtype_name(value_of(self.node).dtype)} {rows} x {inner} -> {outer}{bias}"

    def kernels(self) -> dict[str, Kernel]:
        found: dict[str, Kernel] = {STOCK: (F.linear, ())}
        if onednn := onednn_linear(value_of(self.node).dtype):
            found["onednn"] = onednn, ("none", [], "")
        return found

    def trials(self, kernels: Mapping[str, Kernel], weights: ColdWeights) -> dict[str, Callable[[], Any]]:
        """A call of each kernel on made-up values. A very large layer is tried in part."""
        dtype, (inner, outer) = value_of(self.node).dtype, sizes(value_of(self.turned_weight).shape)
        outer = min(outer, max(_TRIAL_BYTES // (inner * dtype.itemsize) // 64, 1) * 64)
        x = torch.ones(min(self._rows, _TRIAL_ROWS), inner, dtype=dtype, device="cpu")
        bias = None if self.bias is None else x.new_ones(outer)

        def trial(op: Callable[..., torch.Tensor], rest: tuple[Any, ...]) -> None:
            op(x, weights.take(outer, inner, dtype), bias, *rest)

        return {name: functools.partial(trial, *kernel) for name, kernel in kernels.items()}

    def use(self, kernel: Kernel) -> None:
        op, rest = kernel
        node, turned = self.node, self.turned_weight
        with node.graph.inserting_before(node):
            weight = edit.call(node, aten.permute.default, turned, [1, 0])
            call = node.graph.call_function(op, (self.x, weight, self.bias, *rest))
        call.meta = edit.provenance(node) | {"val": value_of(node)}
        node.replace_all_uses_with(call)
        node.graph.erase_node(node)

    @property
    def _rows(self) -> int:
        return fakes.hint(value_of(self.x).shape[0])

    def _is_plain(self) -> bool:
        x, turned = value_of(self.x), value_of(self.turned_weight)
        inner, outer = sizes(turned.shape)
        return (
            x.device.type == "cpu"
            and x.layout == torch.strided
            and effects.root(self.turned_weight).op == "placeholder"
            and not fakes.symbols_in(turned)
            and strides(turned) == (1, inner)
            and inner * outer >= _SMALLEST_WEIGHT
            and bool(self._rows)
            and layout.is_contiguous(x)
            and (
                self.bias is None
                or (sizes(value_of(self.bias).shape) == (outer,) and layout.is_contiguous(value_of(self.bias)))
            )
        )
