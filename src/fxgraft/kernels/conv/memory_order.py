"""Keeping values in channels-last order from one packed convolution to the next.

A rule leaves each result with the strides that it had. That copy is put off here until something reads the strides.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxgraft.graph import OpSet, edit, effects, layout
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.traits import aten, is_aten
from fxgraft.graph.values import signature, tensors_in, value_of
from fxgraft.kernels.conv.candidates import is_our_conv, packed_conv

_POOLS = "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "mean"
_RESIZES = "cat", "constant_pad_nd", "upsample_nearest2d", "upsample_bilinear2d"
_UNTAGGED = "_to_copy", "_native_batch_norm_legit_no_training", "hardswish", "leaky_relu"
_KEEPS_ORDER = OpSet(f"aten::{name}" for name in (*_POOLS, *_RESIZES, *_UNTAGGED))


def keep_channels_last(graph: fx.Graph) -> None:
    """Let the ops that take any strides read the results of packed convolutions as they lie."""
    convolutions = {node for node in graph.nodes if node.target is packed_conv.overload or is_our_conv(node)}
    written = effects.written_roots(graph)
    clones = graph.find_nodes(op="call_function", target=aten.clone.default)
    copies: dict[fx.Node, Any] = {
        node: node.args[0] for node in clones if node.args[0] in convolutions and node not in written
    }
    for node in list(graph.nodes) if copies else ():
        copied = [source for source in node.all_input_nodes if source in copies]
        if not copied or not _takes_any_strides(node) or not written.isdisjoint([node, *node.users]):
            continue
        if node.target is aten.clone.default and signature(value_of(node)) == signature(value_of(copies[copied[0]])):
            if convolutions.issuperset(node.users):
                node.replace_all_uses_with(copies[copied[0]])
                graph.erase_node(node)
        elif all(map(layout.is_contiguous, tensors_in(value_of(node)))):
            for source in copied:
                node.replace_input_with(source, copies[source])
            copies |= _with_old_strides(node)
    edit.erase_unused(copies)


def _takes_any_strides(node: fx.Node) -> bool:
    op: Any = node.target
    if not is_aten(op) or is_outside(node) or effects.has_effect(node) or effects.viewed(node):
        return False
    return torch.Tag.pointwise in op.tags or _KEEPS_ORDER.matches(node)


def _with_old_strides(node: fx.Node) -> dict[fx.Node, fx.Node]:
    """Give the readers of a node whose inputs have new strides contiguous copies. Return each copy with its source."""
    edit.infer(node)
    copies = {}
    for result in [node] if torch.is_tensor(value_of(node)) else list(node.users):
        edit.infer(result)
        if not layout.is_contiguous(value_of(result)):
            with node.graph.inserting_after(result):
                copy = edit.call(result, aten.clone.default, result, memory_format=torch.contiguous_format)
            result.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
            copies[copy] = result
    return copies
