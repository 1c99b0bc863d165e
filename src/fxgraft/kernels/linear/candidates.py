"""The kernels that can run a linear layer on a CPU, and the sizes to time them at."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxgraft import patterns
from fxgraft._torch import fakes, onednn
from fxgraft.graph.values import sizes, strides
from fxgraft.kernels import native, opaque
from fxgraft.kernels.fastest import Fastest
from fxgraft.ops import op
from fxgraft.ops.prepare import prepare

SMALLEST_WEIGHT = 1 << 14
"""With fewer elements, the call costs more than the product."""
_FEW_ROWS = 128
"""With more rows, blocking for the cache counts for more than reading the weight once."""
_TRIAL_BYTES, _TRIAL_PRODUCTS, _TRIAL_ROWS = 8 << 20, 1 << 28, 512
_DYNAMIC_ROWS = (4, 32, 256)
_HEADER_BYTES = 64


def _result(x: Tensor, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


def _dense(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous()


@op("fxgraft::onednn_packed_linear", device="cpu", fake=lambda x, handle, bias, outputs: _result(x, outputs))
def onednn_packed_linear(x: Tensor, handle: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    """Run a linear layer on what `packed_for_onednn` gave."""
    return onednn.linear(x, opaque.packed_in(handle), bias) if x.numel() else _result(x, outputs)


@prepare(fake=opaque.empty_handle)
def packed_for_onednn(weight: Tensor) -> Tensor:
    return opaque.handle_for(onednn.pack_linear_weight(weight.contiguous(), _TRIAL_ROWS))


@prepare(fake=lambda weight: weight.new_empty(_HEADER_BYTES, dtype=torch.uint8))
def packed_in_panels(weight: Tensor) -> Tensor:
    """Return the start of the packed weight. The rest of its storage is half as large if it fits in bfloat16."""
    return native.ops_for(weight).pack.default(weight)[:_HEADER_BYTES]


def _require(holds: object) -> None:
    if not holds:
        raise NotImplementedError


def _few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.numel() // x.shape[-1]
    _require(fakes.symbols_in(rows) or rows <= _FEW_ROWS)
    return native.ops_for(x).few_rows.default(x.contiguous(), weight, _dense(bias))


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, few_rows: int = 0) -> Tensor:
    _require(onednn.supports(x.dtype) and x.dim() > 1)
    return native.ops_for(x).few_rows.default(x.contiguous(), weight, _dense(bias), few_rows)


def _few_rows_or_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Choose at each call. That is for a site whose rows are dynamic, and for its trials, whose tensors are real."""
    _require(fakes.symbols_in(x) or type(x) is Tensor)
    return _onednn(x, weight, bias, _FEW_ROWS // 2)


def _packed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return native.ops_for(x).packed_linear.default(x.contiguous(), packed_in_panels(weight), _dense(bias), len(weight))


def _onednn_packed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _require(onednn.supports(x.dtype) and x.dim() > 1)
    return onednn_packed_linear(x.contiguous(), packed_for_onednn(weight), _dense(bias), len(weight))


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not x.is_cpu or x.dim() < 2 or fakes.symbols_in(weight) or fakes.depends_on_data(x) or not fakes.hint(x.numel()):
        return False
    outputs, depth = sizes(weight.shape)
    is_alike = x.dtype == weight.dtype and (bias is None or (bias.dtype, sizes(bias.shape)) == (x.dtype, (outputs,)))
    return is_alike and strides(weight) in ((depth, 1), (1, outputs)) and outputs * depth >= SMALLEST_WEIGHT


def _trials(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[tuple[Any, ...]]:
    """Return a layer of this depth that is large enough to time, and no larger. Most layers of a model share one."""
    rows, (outputs, depth) = x.numel() // x.shape[-1], weight.shape
    found = []
    for count in _DYNAMIC_ROWS if fakes.symbols_in(rows) else [min(int(rows), _TRIAL_ROWS)]:
        most = min(_TRIAL_BYTES // (depth * x.itemsize), _TRIAL_PRODUCTS // (count * depth))
        width = outputs if outputs < 128 else max(most // 128, 2) * 128
        matrix = x.new_empty(width, depth) if weight.stride(1) == 1 else x.new_empty(depth, width).t()
        found.append((x.new_empty(count, depth), matrix, x.new_empty(width)))
    return found


LINEAR = Fastest(
    patterns.linear,
    {
        "few_rows": _few_rows,
        "onednn": lambda x, weight, bias: _onednn(x, weight, bias),
        "few_rows_or_onednn": _few_rows_or_onednn,
        "packed": _packed,
        "onednn_packed": _onednn_packed,
    },
    when=_fits,
    trials=_trials,
)
