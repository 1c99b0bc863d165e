"""A convolution in one, two or three dimensions, and the batch norm in eval mode that follows it.

Strides, padding and the like are too many to list, so a spelling is made for each convolution that the graph has.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import arguments, op_name
from fxgraft.graph.values import sizes, value_of
from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.forms import kinds_of
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import Spelling, example_tensor, with_parameters
from fxgraft.rewrite.search import readers

_CONVOLUTION = "aten::convolution"
_NORM_IN_EVAL = "aten::_native_batch_norm_legit_no_training"
_TENSORS = ("x", "weight", "bias", "mean", "variance", "norm_weight", "norm_bias")
Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
"""The stride, padding, dilation and groups."""


def _conv_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    convolved = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * (x.dim() - 2), groups)
    return F.batch_norm(convolved, mean, variance, norm_weight, norm_bias, eps=eps)


def _frozen_norm(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Compute batch norm as the `FrozenBatchNorm2d` of detection models does."""
    mean, variance, weight, bias = (row.reshape(1, -1, *[1] * (x.dim() - 2)) for row in (mean, variance, weight, bias))
    scale = weight * (variance + eps).rsqrt()
    return x * scale + (bias - mean * scale)


@functools.cache
def _spelling(rank: int, geometry: Geometry, missing: frozenset[str], momentum: float | None) -> Spelling:
    """Spell a site that lacks the `missing` tensors. With no `momentum`, its norm is spelled out."""
    names = [*(name for name in _TENSORS if name not in missing), "eps"]
    stride, padding, dilation, groups = geometry

    def pattern_arguments(*args: Any) -> tuple[Any, ...]:
        x, weight, *rows, eps = map(dict(zip(names, args, strict=True)).get, (*_TENSORS, "eps"))
        per_dimension = (list(numbers) * (rank // len(numbers)) for numbers in (stride, padding, dilation))
        return x, weight, *rows, eps, *per_dimension, groups

    def function(*args: Any) -> Tensor:
        x, weight, bias, *norm, eps = pattern_arguments(*args)[:8]
        convolved = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * rank, groups)
        if momentum is None:
            return _frozen_norm(convolved, *norm, eps)  # type: ignore[call-arg]
        return F.batch_norm(convolved, *norm, momentum=momentum, eps=eps)  # type: ignore[misc]

    def applies(x: Tensor, weight: Tensor, *rest: Any) -> bool:
        return all(sizes(row.shape) == sizes(weight.shape)[:1] for row in rest[:-1])

    x, weight = example_tensor(2, 2 * groups, *[3] * rank), example_tensor(2 * groups, 2, *[1] * rank)
    example = (x, weight, *[example_tensor(2 * groups)] * (len(names) - 3), 1e-5)
    return Spelling(with_parameters(function, names), example, pattern_arguments, applies=applies)


def _spellings_at(convolution: fx.Node) -> Iterator[Spelling]:
    given = fakes.tree_map(lambda arg: fakes.to_sympy(value_of(arg)), arguments(convolution))
    geometry: Any = (*(tuple(given[name]) for name in ("stride", "padding", "dilation")), given["groups"])
    if given["transposed"] or not all(type(number) is int for number in fakes.tree_leaves(geometry)):
        return
    rank, no_bias = given["weight"].dim() - 2, ["bias"] * (given["bias"] is None)
    for reader in readers(convolution):
        if _NORM_IN_EVAL in kinds_of(reader.target):
            norm = arguments(reader)
            missing = no_bias + [f"norm_{name}" for name in ("weight", "bias") if norm[name] is None]
            yield _spelling(rank, geometry, frozenset(missing), norm["momentum"])
        elif "aten::mul" in kinds_of(reader.target):
            yield _spelling(rank, geometry, frozenset(no_bias), None)


class _ConvNorm(LibraryPattern):
    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        return list(dict.fromkeys(found for node in index.nodes(_CONVOLUTION) for found in _spellings_at(node)))

    def admits(self, spelling: Spelling, index: GraphIndex, nodes: Iterable[fx.Node]) -> bool:
        return all(spelling in _spellings_at(node) for node in nodes if _CONVOLUTION in kinds_of(node.target))

    def near_misses(self, index: GraphIndex) -> Iterator[tuple[fx.Node, str]]:
        for node in index.nodes(_CONVOLUTION):
            for norm in (reader for reader in readers(node) if "batch_norm" in op_name(reader)):
                if _NORM_IN_EVAL not in kinds_of(norm.target):
                    yield norm, "its norm takes the statistics of the batch, as in training mode"
                elif arguments(node)["transposed"]:
                    yield node, "its convolution is transposed"


_ROW = example_tensor(4)
conv_norm = _ConvNorm(
    "conv_norm",
    [_spelling(2, ((1, 1), (1, 1), (1, 1), 1), frozenset(), 0.1), _conv_norm],
    (example_tensor(2, 4, 6, 6), example_tensor(4, 4, 3, 3), *[_ROW] * 5, 1e-5, [1, 1], [1, 1], [1, 1], 1),
)
conv_norm.document("is a convolution and then batch norm in eval mode. Both biases and `norm_weight` may be None.")
