"""Writing an ONNX graph: `g.Exp(-x) + 1` adds three nodes. Equal nodes are made once, and unused ones are left out.

ONNX Runtime has few kernels for narrow dtypes. For float16 it adds casts of its own, and then drops the roundings
between two ops. So a narrow tensor is only ever moved or cast here: any other node gets its operands in 32 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

CONTRIB = "com.microsoft"
NCHWC = "com.microsoft.nchwc"
ONNX_DTYPES: dict[torch.dtype, int] = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
"""The dtypes that hold Python's numbers exactly."""

SAME_SHAPES = "same shapes"
"""The `doc_string` of an `Add` that does not broadcast."""

_OPSET, _IR_VERSION = 20, 9
_MOVES = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Concat", "Gather", "Shape"})
_LOGICAL = frozenset({"And", "Or", "Xor", "Not"})
_PREDICATES = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"})
_POSITIONS = frozenset({"Shape", "ArgMax", "ArgMin"})


class Unconvertible(Exception):
    """A call has no ONNX form that gives PyTorch's result. The message says why."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which arithmetic on `dtype` is done."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _operator(op_type: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda x, y: x.builder.node(op_type, *((y, x) if reflected else (x, y)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the ONNX graph. Python's operators add nodes, and a number takes the other operand's dtype."""

    builder: Builder
    name: str
    dtype: torch.dtype
    shape: tuple[Any, ...] = ()
    """Known only for a converter's arguments and their casts. A dynamic size is a sympy expression."""
    op_type: str = ""
    operands: tuple[Value, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    is_number: bool = False
    """Whether it stands for a Python number, which type promotion ranks below a tensor."""

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __neg__(self) -> Value:
        return self.builder.Neg(self)

    def __invert__(self) -> Value:
        return self.builder.Not(self)

    def __bool__(self) -> bool:
        raise Unconvertible("an argument that must be a constant is dynamic")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int | Value:
        size = self.shape[dim]
        return size if isinstance(size, int) else self.builder.Gather(self.builder.Shape(self), self.builder.int64(dim))

    def sizes(self) -> list[int | Value]:
        return [self.size(dim) for dim in range(self.rank)]

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if self.op_type == "Cast" and self.operands[0].dtype == dtype and wide(dtype) == self.dtype:
            return replace(self.operands[0], shape=self.shape)
        # The runtime merges casts that follow each other, even with its optimiser off.
        source = self.builder.Identity(self) if self.op_type == "Cast" else self
        return replace(self.builder.append("Cast", [source], dtype, {"to": ONNX_DTYPES[dtype]}), shape=self.shape)

    def widened(self) -> Value:
        return self.to(wide(self.dtype))


class Builder:
    """Collects the nodes of one model. Any capitalised attribute, such as `g.Relu`, adds the node of that name."""

    def __init__(self, inexact: Collection[str] = ()) -> None:
        self.inexact = inexact
        """The ops whose float32 kernels are not to be used."""
        self.result: Any = None
        """The fake result of the call that is being converted."""
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._made: dict[Hashable, Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.node, op_type)

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Any]) -> Value:
        dims = [size if isinstance(size, int) else None for size in shape]
        self._inputs.append(helper.make_tensor_value_info(name, ONNX_DTYPES[dtype], dims))
        return Value(self, name, dtype, tuple(shape))

    def constant(self, tensor: torch.Tensor) -> Value:
        proto = initializer(f"constant{len(self._made)}", tensor)
        if (key := (tensor.dtype, tensor.shape, proto.raw_data)) not in self._made:
            self._made[key] = Value(self, proto.name, tensor.dtype, tuple(tensor.shape))
            self._constants.append(proto)
        return self._made[key]

    def tensor(self, operand: Any, dtype: torch.dtype) -> Value:
        """Return a value or a Python number in `dtype`, rounded or wrapped as torch would."""
        if isinstance(operand, Value):
            return operand.to(dtype)
        if type(operand) not in NUMBER_DTYPES or (type(operand) is int and not -(2**63) <= operand < 2**63):
            raise Unconvertible(f"it has no dtype for the number {operand!r}")
        return self.constant(torch.tensor(operand, dtype=NUMBER_DTYPES[type(operand)], device="cpu").to(dtype))

    def int64(self, number: int | Value) -> Value:
        return self.tensor(number, torch.int64)

    def vector(self, numbers: Iterable[int | Value]) -> Value:
        """Return sizes or axes as one int64 tensor."""
        numbers = list(numbers)
        if not any(isinstance(number, Value) for number in numbers):
            return self.constant(torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        parts = [self.Unsqueeze(n, [0]) if isinstance(n, Value) else self.vector([n]) for n in numbers]
        return self.Concat(*parts, axis=0)

    def node(self, op_type: str, *operands: Any, **attributes: Any) -> Value:
        """Add a node. A list becomes an int64 vector, and a number gets the dtype of the first tensor."""
        if op_type not in _MOVES | _LOGICAL:
            operands = tuple(x.widened() if isinstance(x, Value) else x for x in operands)
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        values = [
            x if isinstance(x, Value) else self.vector(x) if isinstance(x, (list, tuple)) else self.tensor(x, dtype)
            for x in operands
        ]
        dtype = torch.bool if op_type in _PREDICATES else torch.int64 if op_type in _POSITIONS else dtype
        return self.append(op_type, values, dtype, attributes)

    def append(self, op_type: str, operands: Sequence[Value], dtype: torch.dtype, attributes: dict[str, Any]) -> Value:
        """Add a node with exactly these operands."""
        if op_type in self.inexact and dtype == torch.float32:
            raise Unconvertible(f"the installed {op_type} kernel does not give PyTorch's result")
        names = [operand.name for operand in operands]
        key = op_type, *names, repr(attributes)
        if key not in self._made:
            name = f"value{len(self._made)}"
            self._nodes.append(helper.make_node(op_type, names, [name], **attributes))
            self._made[key] = Value(self, name, dtype, (), op_type, tuple(operands), attributes)
        return self._made[key]

    def where(self, condition: Value, chosen: Any, other: Any) -> Value:
        """Select like `torch.where`. The runtime's own turns -0.0 into 0.0 where it takes its first operand."""
        dtype = wide(next(x.dtype for x in (chosen, other) if isinstance(x, Value)))

        def select(condition: Value, *choices: Any) -> Value:
            return self.append("Where", [condition, *(self.tensor(x, dtype) for x in choices)], dtype, {})

        def survives(x: Any) -> bool:
            return not dtype.is_floating_point or (not isinstance(x, Value) and repr(x) != "-0.0")

        if survives(chosen):
            return select(condition, chosen, other)
        if survives(other):
            return select(~condition, other, chosen)
        return select(~condition, 1, chosen) * select(condition, 1, other)

    def reshape(self, x: Value, shape: Sequence[int | Value] | Value) -> Value:
        return self.Reshape(x.operands[0] if x.op_type == "Reshape" else x, shape, allowzero=1)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if x.op_type == "Transpose":
            x, order = x.operands[0], [x.attributes["perm"][dim] for dim in order]
        return x if list(order) == sorted(order) else self.Transpose(x, perm=list(order))

    def model(self, results: Sequence[Value]) -> onnx.ModelProto:
        """Return the model that computes `results`, each into memory of its own."""
        nodes, outputs = list(self._nodes), {}
        for position, result in enumerate(results):
            name = result.name
            if name in outputs or not result.op_type:
                nodes.append(helper.make_node("Identity", [result.name], [name := f"output{position}"]))
            outputs[name] = helper.make_tensor_value_info(name, ONNX_DTYPES[result.dtype], None)
        return pruned_model(nodes, self._inputs, list(outputs.values()), self._constants)


def initializer(name: str, tensor: torch.Tensor) -> TensorProto:
    data = tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return TensorProto(name=name, data_type=ONNX_DTYPES[tensor.dtype], dims=tensor.shape, raw_data=data.tobytes())


def pruned_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    constants: Iterable[TensorProto],
) -> onnx.ModelProto:
    """Return a model of those nodes, inputs and constants that the outputs depend on."""
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if node.output[0] in needed:
            needed.update(node.input)
            kept.append(node)
    inputs, constants = ([part for part in parts if part.name in needed] for parts in (inputs, constants))
    domains = sorted({node.domain for node in kept} - {""})
    opsets = [helper.make_opsetid("", _OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
    graph = helper.make_graph(kept[::-1], "block", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
