"""Views, copies and new tensors. An ONNX tensor has no strides, so each is a function of the values alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fxgraft.delegates.onnx.builder import Builder, Value
from fxgraft.delegates.onnx.converters.table import axis, converts, require, static

_END = 2**63 - 1


@converts("alias detach clone lift_fresh lift_fresh_copy _to_copy prims::convert_element_type prims::view_of")
def same_values(g: Builder, x: Value, *dtype: Any, **placement: Any) -> Value:
    return x


@converts("view _unsafe_view")
def view(g: Builder, x: Value, size: Sequence[Any]) -> Value:
    return g.reshape(x, size)


@converts("unsqueeze")
def unsqueeze(g: Builder, x: Value, dim: int) -> Value:
    return g.Unsqueeze(x, [dim])


@converts("squeeze squeeze.dim squeeze.dims prims::squeeze")
def squeeze(g: Builder, x: Value, dim: Any = None) -> Value:
    dims = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    ones = [dim for dim in dims if x.shape[dim] == 1]
    require(x.rank - len(ones) == g.result.dim(), "where the sizes of 1 are constant")
    return g.Squeeze(x, ones) if ones else x


@converts("permute prims::transpose")
def permute(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, [dim % x.rank for dim in dims])


@converts("transpose.int t")
def transpose(g: Builder, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return g.permute(x, order)


@converts("expand")
def expand(g: Builder, x: Value, size: Sequence[Any], *, implicit: bool = False) -> Value:
    if len(size) == x.rank and all(new in (-1, old) for new, old in zip(size, x.shape, strict=True)):
        return x
    return g.Expand(x, [1 if new == -1 else new for new in size])


@converts("prims::broadcast_in_dim")
def broadcast_in_dim(g: Builder, x: Value, shape: Sequence[Any], kept: Sequence[int]) -> Value:
    return g.Expand(g.reshape(x, [x.size(kept.index(d)) if d in kept else 1 for d in range(len(shape))]), shape)


@converts("repeat")
def repeat(g: Builder, x: Value, repeats: Sequence[Any]) -> Value:
    return g.Tile(g.reshape(x, [1] * (len(repeats) - x.rank) + x.sizes()), repeats) if repeats else x


@converts("copy")
def copy(g: Builder, x: Value, src: Any, non_blocking: bool = False) -> Value:
    src = g.tensor(src, x.dtype)
    return src if src.shape == x.shape else g.reshape(g.Expand(src, x.sizes()), x.sizes())


@converts("slice.Tensor")
def slice_(g: Builder, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    return g.Slice(x, [0 if start is None else start], [_END if end is None else end], [dim], [step])


@converts("select.int")
def select(g: Builder, x: Value, dim: int, index: Any) -> Value:
    return g.Gather(x, g.int64(index), axis=dim)


@converts("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(g: Builder, x: Value, split_sizes: Sequence[Any], dim: int = 0) -> list[Value]:
    return [slice_(g, x, dim, *bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(split_sizes)])]


@converts("split.Tensor unsafe_split.Tensor")
def split(g: Builder, x: Value, split_size: Any, dim: int = 0) -> list[Value]:
    return split_with_sizes(g, x, [split_size] * len(g.result), dim)


@converts("unbind.int")
def unbind(g: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [select(g, x, dim, index) for index in range(len(g.result))]


@converts("cat")
def cat(g: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    return g.Concat(*(x.to(g.result.dtype) for x in tensors), axis=dim)


@converts("stack")
def stack(g: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(g, [g.Unsqueeze(x, [dim]) for x in tensors], dim)


@converts("flip")
def flip(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    count = len(dims)
    return g.Slice(x, [-1] * count, [-_END] * count, dims, [-1] * count) if count and x.rank else x


@converts("constant_pad_nd")
def constant_pad(g: Builder, x: Value, pad: Sequence[Any], value: Any = 0) -> Value:
    require(all(isinstance(width, Value) or width >= 0 for width in pad), "for padding that does not crop")
    dims = [x.rank - 1 - pair for pair in range(len(pad) // 2)]
    return g.Pad(x, [*pad[::2], *pad[1::2]], g.tensor(value, x.dtype), dims) if dims else x


converts("triu")(lambda g, x, diagonal=0: g.Trilu(x, g.int64(diagonal), upper=1))
converts("tril")(lambda g, x, diagonal=0: g.Trilu(x, g.int64(diagonal), upper=0))


@converts("slice_scatter")
def slice_scatter(
    g: Builder, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    require(step == 1, "with a step of 1")
    before = [] if start is None else [slice_(g, x, dim, None, start)]
    after = [] if end is None else [slice_(g, x, dim, end)]
    return cat(g, [*before, src, *after], dim)


@converts("select_scatter")
def select_scatter(g: Builder, x: Value, src: Value, dim: int, index: Any) -> Value:
    static(index)
    return slice_scatter(g, x, g.Unsqueeze(src, [axis(x, dim)]), dim, index, index + 1 or None)


@converts("full")
def full(g: Builder, size: Sequence[Any], fill_value: Any, **placement: Any) -> Value:
    value = g.tensor(fill_value, g.result.dtype)
    return g.Expand(value, size) if size else value


def _register_filled(name: str, value: int) -> None:
    converts(name + ".memory_format" * (name == "empty"))(lambda g, size, **placement: full(g, size, value))
    converts(f"{name}_like")(lambda g, x, **placement: full(g, x.sizes(), value))
    converts(f"new_{name}")(lambda g, x, size, **placement: full(g, size, value))


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    _register_filled(_name, _value)
converts("full_like fill.Scalar fill.Tensor")(lambda g, x, value, **placement: full(g, x.sizes(), value))
converts("new_full")(lambda g, x, size, value, **placement: full(g, size, value))
converts("scalar_tensor")(lambda g, value, **placement: full(g, [], value))


@converts("arange.start arange.start_step")
def arange(g: Builder, start: Any, end: Any, step: Any = 1, **placement: Any) -> Value:
    bounds = start, end, step
    require(all(n.dtype == torch.int64 if isinstance(n, Value) else n % 1 == 0 for n in bounds), "for whole numbers")
    require(all(isinstance(n, Value) or abs(n) <= 2**24 for n in bounds), "for numbers that float32 holds")
    return g.Range(*map(g.int64, bounds))


converts("arange")(lambda g, end, **placement: arange(g, 0, end))
converts("prims::iota")(lambda g, length, *, start, step, **placement: arange(g, start, start + length * step, step))
