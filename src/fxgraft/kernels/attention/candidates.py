"""Our attention kernel, as a candidate for each call of `scaled_dot_product_attention` on a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft._torch import fakes
from fxgraft.graph import arguments
from fxgraft.graph.traits import aten
from fxgraft.graph.values import sizes
from fxgraft.kernels import native
from fxgraft.kernels.fastest import Fastest
from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import Spelling, example_tensor, with_parameters

_QUERY, _KEY, _MASK = example_tensor(2, 4, 3, 8), example_tensor(2, 4, 5, 8), example_tensor(2, 1, 3, 5)
_TRIAL_LENGTH, _DYNAMIC_LENGTH, _TRIAL_SCORES = 384, 96, 1 << 20


def _call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)


@functools.cache
def _spelling(masked: bool, causal: bool, scaled: bool, grouped: bool) -> Spelling:
    def to_pattern(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
        return query, key, value, rest[0] if masked else None, rest[-1] if scaled else query.shape[-1] ** -0.5, causal

    def function(*args: Any) -> Tensor:
        *tensors, scale, _ = to_pattern(*args)
        scale = scale if scaled else None
        return F.scaled_dot_product_attention(*tensors, is_causal=causal, scale=scale, enable_gqa=grouped)  # type: ignore[misc]

    names = ["query", "key", "value", *["mask"] * masked, *["scale"] * scaled]
    example = (_QUERY, _KEY, _KEY, *[_MASK] * masked, *[0.25] * scaled)
    return Spelling(with_parameters(function, names), example, to_pattern)


class _Calls(LibraryPattern):
    """Matches torch's op with its own arguments, so that a boolean mask stays one and no spelled form is changed."""

    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        calls = index.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
        kinds = {
            (given["attn_mask"] is not None, given["is_causal"], given["scale"] is not None, given["enable_gqa"])
            for given in map(arguments, calls)
        }
        return [_spelling(*kind) for kind in sorted(kinds)]


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> bool:
    tensors = query, key, value
    if not query.is_cpu or not isinstance(scale, float) or any(map(fakes.depends_on_data, tensors)):
        return False
    if any(tensor.dim() != 4 or tensor.dtype != query.dtype or not fakes.hint(tensor.numel()) for tensor in tensors):
        return False
    queries, keys, values = (sizes(tensor.shape) for tensor in tensors)
    # A cache's keys and values can have a symbol each for their one length, which the kernel checks.
    if keys[:2] != values[:2] or queries[0] != keys[0] or fakes.symbols_in([query.shape[1::2], value.shape[1::2]]):
        return False
    if queries[1] % keys[1]:  # Torch broadcasts one head of queries over those of the keys.
        return False
    return mask is None or (mask.dtype in (query.dtype, torch.bool) and 0 < mask.dim() <= 4 and not causal)


def _ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        mask = mask.expand(*mask.shape[:3], key.shape[2]) if sizes(mask.shape)[3] == 1 else mask
    rows = [
        tensor if tensor is None or sizes(tensor.stride())[3] == 1 else tensor.contiguous()
        for tensor in (query, key, value, mask)
    ]
    return native.ops_for(query).attention.default(*rows, scale, causal).transpose(1, 2)


def _trials(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> list[Any]:
    """Return a call with heads and lengths that are quick to time."""
    queries, keys = (
        _DYNAMIC_LENGTH if fakes.symbols_in(length) else min(length, _TRIAL_LENGTH)
        for length in (query.shape[2], key.shape[2])
    )
    group = query.shape[1] // key.shape[1]
    heads = max(min(_TRIAL_SCORES // (queries * keys * group), fakes.hint(key.shape[0]) * key.shape[1]), 1)
    tensors = [query.new_empty(1, heads * group, queries, query.shape[3])]
    tensors += [tensor.new_empty(1, heads, keys, tensor.shape[3]) for tensor in (key, value)]
    return [(*tensors, None if mask is None else mask.new_empty(1, 1, queries, keys), 0.125, causal)]


_PATTERN = _Calls("attention", [_call], (_QUERY, _KEY, _KEY, _MASK, 0.25, False))
ATTENTION = Fastest(_PATTERN, {"panels": _ours}, when=_fits, trials=_trials)
