"""Fusing a convolution whose weight is a constant with the batch norm, residual sum and ReLU that follow it.

On a CPU the runtime's fastest convolution works on NCHWc, in which a vector's worth of channels lie side by side. It
takes the sum and the ReLU in the same pass, and its result stays in that layout for the next convolution.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import NodeProto
from onnx.helper import get_attribute_value, make_node

from fxgraft.delegates.onnx.builder import NCHWC, SAME_SHAPES, one_node
from fxgraft.delegates.onnx.kernels import try_kernel
from fxgraft.delegates.onnx.session import checked_providers

_LARGEST_SCALE = 2.0**16
"""A batch norm that scales by more stays a node, so that no sum overflows that would not have."""


@dataclass
class _Convolution:
    source: str
    result: str
    weight: torch.Tensor
    bias: torch.Tensor
    options: dict[str, Any]
    blocked_weight: torch.Tensor | None = None
    addend: str | None = None
    has_relu: bool = False


def fuse_convolutions(
    nodes: Sequence[NodeProto], constants: dict[str, torch.Tensor], results: Collection[str], may_block: bool
) -> list[NodeProto]:
    """Return the new nodes, of which some may be unused, and add their weights to `constants`."""
    readers = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[name].append(node)
    writer = _Writer(constants)
    taken: set[str] = set()
    fused: dict[str, _Convolution] = {}

    def absorb(conv: _Convolution, op_type: str, fits: Callable[[NodeProto], bool] | None = None) -> NodeProto | None:
        """Make the only reader of the result a part of the convolution, and return it, if it is such a node."""
        node = readers[conv.result][0] if len(readers[conv.result]) == 1 and conv.result not in results else None
        if node is None or node.op_type != op_type or node.output[0] in taken or (fits and not fits(node)):
            return None
        conv.result = node.output[0]
        taken.add(conv.result)
        return node

    for node in nodes:
        if (conv := _convolution(node, constants)) is None:
            continue
        taken.add(conv.result)
        absorb(conv, "BatchNormalization", functools.partial(_fold_norm, conv, constants=constants))
        if may_block and (blocked := _blocked_weight(conv)) is not None:
            conv.blocked_weight, before_sum = blocked, conv.result
            if add := absorb(conv, "Add", lambda add: add.doc_string == SAME_SHAPES):
                (conv.addend,) = set(add.input) - {before_sum}
            conv.has_relu = absorb(conv, "Relu") is not None
        fused[conv.result] = conv
    for node in nodes:
        if node.output[0] in fused:
            writer.add(fused[node.output[0]])
        elif node.output[0] not in taken:
            writer.nodes.append(node)
    return writer.nodes


def _convolution(node: NodeProto, constants: dict[str, torch.Tensor]) -> _Convolution | None:
    if node.op_type != "Conv" or not all(name in constants for name in node.input[1:]):
        return None
    weight = constants[node.input[1]]
    bias = constants[node.input[2]] if len(node.input) > 2 else weight.new_zeros(len(weight))
    options = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    return _Convolution(node.input[0], node.output[0], weight, bias, options)


def _fold_norm(conv: _Convolution, norm: NodeProto, constants: dict[str, torch.Tensor]) -> bool:
    """Scale the weight and shift the bias, unless that would turn a weight into zero or an infinity."""
    if not all(name in constants for name in norm.input[1:]):
        return False
    gain, shift, mean, variance = (constants[name].double() for name in norm.input[1:])
    scale = gain / variance.sqrt()
    weight = (conv.weight * scale.view(-1, *[1] * (conv.weight.dim() - 1))).to(conv.weight.dtype)
    bias = ((conv.bias - mean) * scale + shift).to(conv.weight.dtype)
    is_finite = weight.isfinite().all() and bias.isfinite().all()
    if not is_finite or scale.abs().max() > _LARGEST_SCALE or ((weight == 0) != (conv.weight == 0)).any():
        return False
    conv.weight, conv.bias = weight, bias
    return True


@functools.cache
def _block_size() -> int | None:
    """Return how many channels NCHWc keeps together on this CPU, which the runtime shows by padding, or None."""
    x = torch.zeros(1, 4, 1, 1, dtype=torch.float32, device="cpu")
    padded = try_kernel(one_node("ReorderInput", domain=NCHWC), x, checked_providers(None))
    return None if padded is None else padded.shape[1]


def _blocked_weight(conv: _Convolution) -> torch.Tensor | None:
    """Return the weight in the order that the NCHWc kernels read, if the channels fill whole blocks."""
    weight, groups = conv.weight, conv.options["group"]
    if weight.dim() != 4 or weight.dtype != torch.float32 or (block := _block_size()) is None:
        return None
    outputs, inputs = weight.shape[:2]
    if outputs % block == 0 and (inputs < block if groups == 1 else inputs == 1 and groups == outputs):
        return weight.unflatten(0, (-1, block)).permute(0, 2, 3, 4, 1).reshape(weight.shape)
    if (outputs // groups) % block == 0 and inputs % block == 0:
        blocks = weight.unflatten(1, (-1, block)).unflatten(0, (-1, block))
        return blocks.permute(0, 2, 4, 5, 3, 1).reshape(weight.shape)
    return None


class _Writer:
    """This collects the new nodes. A value `x` has its NCHWc twin under the name `x_blocked`."""

    def __init__(self, constants: dict[str, torch.Tensor]) -> None:
        self.nodes: list[NodeProto] = []
        self._constants = constants
        self._blocked: set[str] = set()

    def add(self, conv: _Convolution) -> None:
        weight, bias = f"{conv.result}_weight", f"{conv.result}_bias"
        self._constants[weight] = conv.weight if conv.blocked_weight is None else conv.blocked_weight
        self._constants[bias] = conv.bias
        if conv.blocked_weight is None:
            self.nodes.append(make_node("Conv", [conv.source, weight, bias], [conv.result], **conv.options))
            return
        is_narrow = conv.options["group"] == 1 and conv.weight.shape[1] < (_block_size() or 0)
        inputs = [conv.source if is_narrow else self._twin(conv.source), weight, bias]
        inputs += [] if conv.addend is None else [self._twin(conv.addend)]
        self._blocked.add(conv.result)
        result, options = self._twin(conv.result), conv.options | ({"activation": "Relu"} if conv.has_relu else {})
        self.nodes.append(make_node("Conv", inputs, [result], domain=NCHWC, **options))
        self.nodes.append(make_node("ReorderOutput", [result], [conv.result], domain=NCHWC, channels=len(conv.bias)))

    def _twin(self, name: str) -> str:
        if name not in self._blocked:
            self._blocked.add(name)
            self.nodes.append(make_node("ReorderInput", [name], [f"{name}_blocked"], domain=NCHWC))
        return f"{name}_blocked"
