"""Fusing a convolution whose weight is a constant with the batch norm, residual sum and ReLU that follow it.

On a CPU the runtime's fastest convolution works on NCHWc, in which a vector's worth of channels lie side by side. It
takes the sum and the ReLU in the same pass, and its result stays in that layout for the next convolution.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import NodeProto, helper

from fxgraft.delegates.onnx.builder import NCHWC, SAME_SHAPES, Builder
from fxgraft.delegates.onnx.session import Session, checked_providers

_LARGEST_SCALE = 2.0**16
"""A batch norm that scales by more stays a node, so that no sum overflows that would not have."""


@dataclass
class _Convolution:
    source: str
    result: str
    weight: torch.Tensor
    bias: torch.Tensor
    options: dict[str, Any]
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
    uses = Counter(results) + Counter({name: len(found) for name, found in readers.items()})
    writer, taken = _Writer(constants), set()
    fused: dict[str, tuple[_Convolution, torch.Tensor | None]] = {}

    def next_node(conv: _Convolution, op_type: str) -> NodeProto | None:
        node = readers[conv.result][0] if uses[conv.result] == 1 and readers[conv.result] else None
        return node if node is not None and node.op_type == op_type and node.output[0] not in taken else None

    def absorb(conv: _Convolution, node: NodeProto) -> None:
        conv.result = node.output[0]
        taken.add(conv.result)

    for node in nodes:
        if (conv := _convolution(node, constants)) is None:
            continue
        absorb(conv, node)
        if (norm := next_node(conv, "BatchNormalization")) and _fold_norm(conv, norm, constants):
            absorb(conv, norm)
        blocked = _blocked_weight(conv) if may_block else None
        if blocked is not None and (add := next_node(conv, "Add")) and add.doc_string == SAME_SHAPES:
            (conv.addend,) = set(add.input) - {conv.result}
            absorb(conv, add)
        if blocked is not None and (relu := next_node(conv, "Relu")):
            conv.has_relu = True
            absorb(conv, relu)
        fused[conv.result] = conv, blocked
    for node in nodes:
        if node.output[0] in fused:
            writer.add(*fused[node.output[0]])
        elif node.output[0] not in taken:
            writer.nodes.append(node)
    return writer.nodes


def _convolution(node: NodeProto, constants: dict[str, torch.Tensor]) -> _Convolution | None:
    if node.op_type != "Conv" or not all(name in constants for name in node.input[1:]):
        return None
    weight, *bias = (constants[name] for name in node.input[1:])
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return _Convolution(node.input[0], "", weight, bias[0] if bias else weight.new_zeros(len(weight)), options)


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
    """How many channels NCHWc keeps together on this CPU, which the runtime shows by padding; None if it has none."""
    builder = Builder()
    reordered = builder.ReorderInput(builder.input("input0", torch.float32, [1, 4, 1, 1]), domain=NCHWC)
    try:
        session = Session(builder.model([reordered]).SerializeToString(), checked_providers(None), 1, {})
        return session(torch.zeros(1, 4, 1, 1, dtype=torch.float32, device="cpu"))[0].shape[1]
    except Exception:  # The runtime's errors have no base class of their own.
        return None


def _blocked_weight(conv: _Convolution) -> torch.Tensor | None:
    """The weight in the order that the NCHWc kernels read, if the channels fill whole blocks."""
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
    """Collects nodes. A value `x` has its NCHWc twin under the name `x_blocked`."""

    def __init__(self, constants: dict[str, torch.Tensor]) -> None:
        self.nodes: list[NodeProto] = []
        self._constants = constants
        self._blocked: set[str] = set()

    def add(self, conv: _Convolution, blocked_weight: torch.Tensor | None) -> None:
        weight, bias = f"{conv.result}_weight", f"{conv.result}_bias"
        self._constants |= {weight: conv.weight if blocked_weight is None else blocked_weight, bias: conv.bias}
        if blocked_weight is None:
            self.nodes.append(helper.make_node("Conv", [conv.source, weight, bias], [conv.result], **conv.options))
            return
        is_narrow = conv.options["group"] == 1 and conv.weight.shape[1] < (_block_size() or 0)
        inputs = [conv.source if is_narrow else self._twin(conv.source), weight, bias]
        inputs += [] if conv.addend is None else [self._twin(conv.addend)]
        self._blocked.add(conv.result)
        result, options = self._twin(conv.result), conv.options | ({"activation": "Relu"} if conv.has_relu else {})
        self.nodes.append(helper.make_node("Conv", inputs, [result], domain=NCHWC, **options))
        self.nodes.append(
            helper.make_node("ReorderOutput", [result], [conv.result], domain=NCHWC, channels=len(conv.bias))
        )

    def _twin(self, name: str) -> str:
        if name not in self._blocked:
            self._blocked.add(name)
            self.nodes.append(helper.make_node("ReorderInput", [name], [f"{name}_blocked"], domain=NCHWC))
        return f"{name}_blocked"
