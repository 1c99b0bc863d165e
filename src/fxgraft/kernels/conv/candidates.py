"""oneDNN's 2-D convolution and ours, in channels-last order, on a packed weight into which a batch norm is folded."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft import patterns
from fxgraft._torch import fakes, onednn
from fxgraft.graph import arguments, op_name
from fxgraft.graph.traits import aten
from fxgraft.graph.values import sizes, widened
from fxgraft.kernels import native, opaque
from fxgraft.kernels.fastest import Fastest
from fxgraft.kernels.linear.candidates import packed_in_panels
from fxgraft.ops import op
from fxgraft.ops.prepare import prepare
from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import Spelling, example_tensor, with_parameters

_LEAST_PRODUCTS = 1 << 18
"""With fewer, the call costs more than the convolution."""
_TRIAL_CHANNELS, _TRIAL_SIDE = 256, 14
_FEWEST_OUTPUTS = 24
"""Our kernel computes 32 at a time."""


def is_our_conv(node: fx.Node) -> bool:
    return op_name(node) in [f"{namespace}::conv" for namespace in native.NAMESPACES]


def _empty_result(x: Tensor, handle: Tensor, bias: Tensor, window: list[int], *geometry: Any) -> Tensor:
    return native.convolved(x, len(bias), zip(window, *geometry[:3], strict=True))


@op("fxgraft::packed_conv", device="cpu", fake=_empty_result)
def packed_conv(
    x: Tensor,
    handle: Tensor,
    bias: Tensor,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """Convolve with a weight that `_packed` gave. The result is in channels-last order."""
    result = onednn.convolution(x, opaque.packed_in(handle), bias, (padding, stride, dilation, groups))
    return result.as_strided(result.shape, native.channels_last(result.shape))


def _fake_packed(weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return opaque.empty_handle(), weight.new_empty(len(weight))


def _folded(weight: Tensor, bias: Tensor | None, norm: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of one convolution that includes the `norm`, if there is one."""
    wide = widened(weight)
    shift = wide.new_zeros(len(weight)) if bias is None else widened(bias)
    if norm:
        mean, variance, gain, offset, eps = norm
        scale = (widened(variance) + eps).rsqrt() * (1 if gain is None else gain)
        wide, shift = wide * scale[:, None, None, None], (shift - mean) * scale + (0 if offset is None else offset)
    return wide.to(weight.dtype), shift.to(weight.dtype)


@prepare(fake=_fake_packed)
def _packed(
    weight: Tensor, bias: Tensor | None, norm: Sequence[Any], geometry: Any, shape: Any
) -> tuple[Tensor, Tensor]:
    weight, bias = _folded(weight, bias, norm)
    return opaque.handle_for(onednn.pack_conv_weight(weight, geometry, shape)), bias


@prepare(fake=lambda weight, bias, norm: (packed_in_panels.fake(weight), weight.new_empty(len(weight))))
def _in_panels(weight: Tensor, bias: Tensor | None, norm: Sequence[Any]) -> tuple[Tensor, Tensor]:
    weight, bias = _folded(weight, bias, norm)
    return packed_in_panels.function(weight.permute(0, 2, 3, 1).flatten(1)), bias


def _ours(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *norm, stride, padding, dilation, groups = rest
    if groups > 1 or len(weight) < _FEWEST_OUTPUTS:
        raise NotImplementedError
    axes = [int(number) for axis in zip(weight.shape[2:], stride, padding, dilation, strict=True) for number in axis]
    x = x.contiguous(memory_format=torch.channels_last)
    return native.ops_for(x).conv.default(x, *_in_panels(weight, bias, norm), None, False, *axes)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *norm, stride, padding, dilation, groups = rest
    if not onednn.supports(x.dtype):
        raise NotImplementedError
    # oneDNN picks a weight's layout by the input's sizes. With dynamic ones it is left to guess.
    shape = None if fakes.symbols_in(x) else list(map(int, x.shape))
    prepared = _packed(weight, bias, norm, (padding, stride, dilation, groups), shape)
    x = x.contiguous(memory_format=torch.channels_last)
    return packed_conv(x, *prepared, list(weight.shape[2:]), stride, padding, dilation, groups)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> bool:
    if not x.is_cpu or x.dim() != 4 or x.dtype != weight.dtype or fakes.depends_on_data(x) or fakes.symbols_in(weight):
        return False
    return fakes.hint(x.numel()) // sizes(x.shape)[1] * weight.numel() >= _LEAST_PRODUCTS


def _trials(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Any]:
    """Return the same two convolutions for every site. If a model's got different kernels, the order would change."""
    x = x.new_empty(1, _TRIAL_SIDE, _TRIAL_SIDE, _TRIAL_CHANNELS).permute(0, 3, 1, 2)
    row = x.new_empty(_TRIAL_CHANNELS)
    norm = [*[row] * 4, 1e-5] if rest[:-4] else []
    weights = [x.new_empty(_TRIAL_CHANNELS, _TRIAL_CHANNELS, taps, taps) for taps in (1, 3)]
    return [(x, weight, row, *norm, [1, 1], [0, 0], [1, 1], 1) for weight in weights]


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0, 0], groups)


@functools.cache
def _spelling(has_bias: bool, *geometry: Any) -> Spelling:
    def to_pattern(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Any, ...]:
        return x, weight, bias, *(list(pair) * (2 // len(pair)) for pair in geometry[:3]), geometry[3]

    def function(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _conv(x, weight, bias, *geometry)

    groups = geometry[3]
    example = example_tensor(2, 2 * groups, 3, 3), example_tensor(2 * groups, 2, 1, 1), example_tensor(2 * groups)
    return Spelling(
        with_parameters(function, ["x", "weight", "bias"][: 2 + has_bias]), example[: 2 + has_bias], to_pattern
    )


class _Convolutions(LibraryPattern):
    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        found = []
        for given in map(arguments, index.graph.find_nodes(op="call_function", target=aten.convolution.default)):
            geometry = (*(tuple(given[name]) for name in ("stride", "padding", "dilation")), given["groups"])
            is_plain = all(type(number) is int for number in fakes.tree_leaves(geometry)) and not given["transposed"]
            if is_plain and given["weight"].meta["val"].dim() == 4:
                found.append(_spelling(given["bias"] is not None, *geometry))
        return list(dict.fromkeys(found))


_EXAMPLE = example_tensor(2, 4, 3, 3), example_tensor(4, 4, 1, 1), example_tensor(4), [1, 1], [0, 0], [1, 1], 1
CONVOLUTIONS = [
    Fastest(pattern, {"onednn_packed": _convolve, "packed": _ours}, when=_fits, trials=_trials)
    for pattern in (patterns.conv_norm, _Convolutions("conv", [_conv], _EXAMPLE))
]
