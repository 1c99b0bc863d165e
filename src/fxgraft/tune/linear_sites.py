"""Linear layers on a CPU, and the kernels that can run them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.cache.store import Cache
from fxgraft.graph import arguments, edit, effects, layout
from fxgraft.graph.values import dtype_name, sizes, strides, value_of
from fxgraft.kernels.linear import few_rows
from fxgraft.kernels.linear.op import KERNELS, STOCK, candidates, linear
from fxgraft.ops.comparing import agree, perturb_
from fxgraft.tune.trials import Choose, Trials, timed

aten = torch.ops.aten

_SMALLEST_WEIGHT = 1 << 14
"""With fewer elements, the call costs more than the product."""
_POOL_BYTES = 72 << 20
_TRIAL_BYTES = 8 << 20
_TRIAL_PRODUCTS = 1 << 28
_TRIAL_ROWS = 512
_ROW_RANGES = {3: 8, 24: 64, 192: None}
"""For a dynamic number of rows: the numbers that are tried, and up to how many rows each result holds."""


def prepare_kernels(inputs: Iterable[object], cache: Cache | None) -> None:
    """Starts to build what linear layers with these weights could use."""
    tensors = [each for each in inputs if isinstance(each, torch.nn.Parameter) and each.is_cpu and each.ndim == 2]
    for dtype in {each.dtype for each in tensors if each.numel() >= _SMALLEST_WEIGHT}:
        few_rows.prepare(dtype, cache)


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
    """An `mm` or `addmm` whose right operand is an input of the graph, or its transpose."""

    node: fx.Node

    @staticmethod
    def all_in(graph: fx.Graph) -> Iterator[LinearSite]:
        for node in [each for each in graph.nodes if each.target in (aten.mm.default, aten.addmm.default)]:
            given, site = arguments(node), LinearSite(node)
            if given.get("alpha", 1) == given.get("beta", 1) == 1 and site._is_plain():
                yield site

    @property
    def x(self) -> Any:
        return self.node.args[-2]

    @property
    def turned_weight(self) -> Any:
        return self.node.args[-1]

    @property
    def bias(self) -> Any:
        return self.node.args[0] if self.node.target is aten.addmm.default else None

    def plan(self, weights: ColdWeights, cache: Cache | None, choose: Choose) -> str | None:
        """What `fxgraft::linear` should run; None if torch's own kernel is best."""
        rows = value_of(self.x).shape[0]
        ranges = _ROW_RANGES if fakes.symbols_in(rows) else {fakes.hint(rows): None}
        plan = []
        for tried, limit in ranges.items():
            names = candidates(value_of(self.node).dtype, tried, cache)
            if names == [STOCK]:
                plan += [STOCK, limit]
                continue
            trials = functools.partial(self._trials, names, tried, weights)
            choice = choose(self._name(tried), " ".join(names), trials)
            plan += [choice.kernel, limit]
        return None if set(plan[::2]) == {STOCK} else " ".join(map(str, plan[:-1]))

    def _name(self, rows: int) -> str:
        inner, outer = sizes(value_of(self.turned_weight).shape)
        notes = ("" if self.bias is None else " + bias") + (", transposed" if self._depth_first else "")
        return f"linear {dtype_name(value_of(self.node).dtype)} {rows} x {inner} -> {outer}{notes}"

    def _trials(self, names: list[str], rows: int, weights: ColdWeights) -> Trials:
        """A call of each kernel on made-up values. A very large layer is tried in part."""
        dtype, (inner, outer) = value_of(self.node).dtype, sizes(value_of(self.turned_weight).shape)
        x = torch.ones(min(rows, _TRIAL_ROWS), inner, dtype=dtype, device="cpu")
        perturb_(x)
        most = min(_TRIAL_BYTES // (inner * dtype.itemsize), _TRIAL_PRODUCTS // x.numel())
        outer = min(outer, max(most // 64, 4) * 64)
        bias = None if self.bias is None else x.new_ones(outer)

        def weight() -> torch.Tensor:
            return weights.take(inner, outer, dtype).t() if self._depth_first else weights.take(outer, inner, dtype)

        expected = torch.nn.functional.linear(x, weight(), bias)  # All the weights are equal.

        def trial(name: str) -> float | None:
            cold, results = weight(), []
            seconds = timed(lambda: results.append(KERNELS[name](x, cold, bias)))
            return seconds if agree(results[0], expected) else None

        return {name: functools.partial(trial, name) for name in names}

    def use(self, plan: str) -> None:
        node = self.node
        with node.graph.inserting_before(node):
            weight = edit.call(node, aten.permute.default, self.turned_weight, [1, 0])
            call = node.graph.call_function(linear.overload, (_first_alike(self.x), weight, self.bias, plan))
        call.meta = edit.provenance(node) | {"val": value_of(node)}
        node.replace_all_uses_with(call)
        node.graph.erase_node(node)

    @property
    def _depth_first(self) -> bool:
        return strides(value_of(self.turned_weight))[1] == 1

    def _is_plain(self) -> bool:
        x, turned = value_of(self.x), value_of(self.turned_weight)
        inner, outer = sizes(turned.shape)
        return (
            x.device.type == "cpu"
            and x.layout == torch.strided
            and effects.root(self.turned_weight).op == "placeholder"
            and not fakes.symbols_in(turned)
            and strides(turned) in ((1, inner), (outer, 1))
            and inner * outer >= _SMALLEST_WEIGHT
            and not fakes.depends_on_data(x)
            and bool(fakes.hint(x.shape[0]))
            and x.dtype == turned.dtype
            and layout.is_contiguous(x)
            and (
                self.bias is None
                or (sizes(value_of(self.bias).shape) == (outer,) and layout.is_contiguous(value_of(self.bias)))
            )
        )


def _first_alike(x: fx.Node) -> fx.Node:
    """Inductor would compute a value once for each view of it that an op of ours reads."""
    if x.target is not aten.view.default:
        return x
    return min(each for each in x.all_input_nodes[0].users if (each.target, each.args) == (x.target, x.args))
