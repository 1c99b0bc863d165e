"""Reading and writing at indices. An index that torch refuses makes the runtime raise."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import Builder, Value
from fxgraft.delegates.onnx.converters.table import axis, converts, require

_OUT_OF_RANGE = 2**62


def _from_front(g: Builder, index: Value) -> Value:
    """ONNX counts a negative index from the end, where these ops raise. So it is moved out of range."""
    index = index.to(torch.int64)
    return g.where(index < 0, _OUT_OF_RANGE, index)


@converts("embedding")
def embedding(g: Builder, weight: Value, indices: Value, *for_backward: Any) -> Value:
    return g.Gather(weight, _from_front(g, indices), axis=0)


@converts("index_select")
def index_select(g: Builder, x: Value, dim: int, index: Value) -> Value:
    return g.Gather(x, g.reshape(_from_front(g, index), [-1]), axis=axis(x, dim))


@converts("gather")
def gather(g: Builder, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    require(index.rank == x.rank, "for an index of the input's rank")
    return g.GatherElements(x, _from_front(g, index), axis=axis(x, dim))


@converts("scatter.src scatter.value")
def scatter(g: Builder, x: Value, dim: int, index: Value, src: Any, *, reduction: str = "none") -> Value:
    require(index.rank == x.rank, "for an index of the input's rank")
    src = g.tensor(src, x.dtype)
    updates = g.Slice(src, [0] * x.rank, index.sizes()) if src.rank else g.Expand(src, index.sizes())
    return g.ScatterElements(x, _from_front(g, index), updates, axis=axis(x, dim), reduction=reduction)


converts("scatter_add")(functools.partial(scatter, reduction="add"))


class _Indices:
    """The tensors in `x[:, i, :, j]`, as one tensor of coordinates for an `x` whose indexed dimensions come first."""

    def __init__(self, g: Builder, x: Value, indices: Sequence[Value | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        require(all(index.dtype in (torch.int32, torch.int64) for index in given.values()), "for integer indices")
        self.dims, self.others = list(given), [dim for dim in range(x.rank) if dim not in given]
        tensors = [index.to(torch.int64) for index in given.values()]
        shape = g.Shape(functools.reduce(operator.add, tensors))
        self.coordinates = g.Concat(*(g.Unsqueeze(g.Expand(index, shape), [-1]) for index in tensors), axis=-1)
        rank = max(index.rank for index in tensors)
        # Torch leaves the indices' dimensions in place if they are neighbours, and else puts them first too.
        before = self.dims[0] if self.dims[-1] - self.dims[0] < len(self.dims) else 0
        self.result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(self.others))]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


@converts("index.Tensor _unsafe_index.Tensor")
def index(g: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    found = _Indices(g, x, indices)
    if len(found.dims) == 1:
        return g.Gather(x, indices[found.dims[0]], axis=found.dims[0])
    return g.permute(g.GatherND(g.permute(x, found.dims + found.others), found.coordinates), found.result_order)


@converts("index_put _unsafe_index_put")
def index_put(g: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    """It scatters rows of a matrix, because the threads of `ScatterND` race for an index that occurs twice."""
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and not values.rank and not accumulate:
        return g.where(g.reshape(mask, mask.sizes() + [1] * (x.rank - mask.rank)), values.to(x.dtype), x)
    found = _Indices(g, x, indices)
    indexed, others = ([x.size(dim) for dim in dims] for dims in (found.dims, found.others))
    require(values.rank <= len(found.result_order), "for values of at most the indexed rank")
    rows = g.GatherND(g.reshape(g.Range(g.int64(0), math.prod(indexed), 1), indexed), found.coordinates)
    shape = g.Concat(g.Shape(rows), others, axis=0)
    values = g.Expand(values.to(x.dtype), g.Gather(shape, found.result_order))
    updates = g.reshape(g.permute(values, _inverse(found.result_order)), [-1, math.prod(others)])
    matrix = g.reshape(g.permute(x, found.dims + found.others), [-1, math.prod(others)])
    places = g.Expand(g.reshape(rows, [-1, 1]), g.Shape(updates))
    written = g.ScatterElements(matrix, places, updates, axis=0, reduction="add" if accumulate else "none")
    return g.permute(g.reshape(written, indexed + others), _inverse(found.dims + found.others))
