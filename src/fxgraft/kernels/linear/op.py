"""The op that a tuned linear layer calls."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft._torch.kernels import has_onednn_linear, onednn_linear
from fxgraft.cache.store import Cache
from fxgraft.kernels.linear import few_rows
from fxgraft.ops import op

STOCK = "aten"
KERNELS: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    STOCK: F.linear,
    "onednn": onednn_linear,
    "few_rows": few_rows.linear,
}
FEW_ROWS = 128
"""With more rows, a library's blocking for the cache counts for more than reading the weight once."""


def candidates(dtype: torch.dtype, rows: int, cache: Cache | None) -> list[str]:
    usable = {"onednn": has_onednn_linear(dtype), "few_rows": rows <= FEW_ROWS and few_rows.load(dtype, cache)}
    return [name for name in KERNELS if usable.get(name, True)]


@op("fxgraft::linear", device="cpu", fake=lambda x, weight, bias, plan: x.new_empty(x.shape[0], weight.shape[0]))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, plan: str) -> Tensor:
    """`F.linear` of a 2-D `x`. The plan `"few_rows 8 aten"` means `few_rows` up to 8 rows, and `aten` above."""
    limits, kernels = _read(plan)
    return kernels[bisect.bisect_left(limits, x.shape[0]) if limits else 0](x, weight, bias)


@functools.cache
def _read(plan: str) -> tuple[list[int], list[Callable[..., Tensor]]]:
    words = plan.split()
    return [int(each) for each in words[1::2]], [KERNELS[each] for each in words[::2]]
