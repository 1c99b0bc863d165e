"""The ways to read each op, so that equivalent ops match one another. Each reading gives the same bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymFloat, SymInt, fx

from fxgraft._torch import operators, wrappers
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import View, arguments, called_op, op_name, traits
from fxgraft.graph.values import shape_of, value_of
from fxgraft.rewrite.terms import Form, Ref, Term

Read = Callable[[fx.Node], Ref]

MATMUL, ITEM, EMPTY = "aten::matmul", "item", "aten::empty"
SAFE_SOFTMAX = "aten::_safe_softmax"
_ADD, _MUL, _POW = "aten::add", "aten::mul", "aten::pow"
_ROOTS = {-0.5: "aten::rsqrt", 0.5: "aten::sqrt", -1: "aten::reciprocal"}


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_COMMUTATIVE = _aten(
    "add mul maximum minimum eq ne logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
)
_REDUCTIONS = _aten(
    "sum mean amax amin var std var_mean logsumexp linalg_vector_norm _softmax _safe_softmax _log_softmax cumsum"
)
_PRODUCTS = _aten("mm bmm mv dot")
_EMPTIES = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_SAID_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "half_to_float", "keepdim"}
_KINDS = {
    _MUL: {_MUL, _POW},
    _POW: {_POW, _MUL, *_ROOTS.values()},
    "aten::rsub": {"aten::sub"},
    **{product: {MATMUL} for product in _PRODUCTS},
    "aten::addmm": {_ADD, _MUL, MATMUL},
    "aten::baddbmm": {_ADD, _MUL, MATMUL},
    **{root: {root, _POW} for root in _ROOTS.values()},
    **{empty: {EMPTY} for empty in _EMPTIES},
}


@functools.cache
def kinds_of(op: Any) -> frozenset[str]:
    """Return every kind that a call of `op` may be read as."""
    name = _name(op)
    return frozenset(_KINDS.get(name, {name}))


def forms_of(node: fx.Node, read: Read) -> list[Form]:
    """Return the readings of a node, its own first."""
    op = called_op(node)
    if node.op != "call_function":
        return []
    if op is operator.getitem:
        return [Form(ITEM, "other", (_operand(node.args[0], read),), {"index": node.args[1]})]
    name = _name(op)
    if not isinstance(op, OpOverload):
        return [_other(name, {**{str(i): arg for i, arg in enumerate(node.args)}, **node.kwargs}, read)]
    given = _arguments(node, op)
    if name in _PRODUCTS:
        operands = tuple(read(arg) for arg in given.values() if isinstance(arg, fx.Node))
        return [Form(MATMUL, "matmul" if name.endswith("mm") else "other", operands)]
    if name in ("aten::addmm", "aten::baddbmm"):
        return [_product_and_sum(node, given, read)]
    if name in _EMPTIES:
        return [Form(EMPTY, "other", ())]
    if name in _REDUCTIONS:
        options = {key: _option(arg) for key, arg in given.items() if key not in ("self", *_SAID_BY_THE_RESULT)}
        return [Form(name, "reduction", (read(given["self"]),), options)]
    if is_pointwise(op):
        return _pointwise(name, op, given, read)
    if name == "aten::cat":
        given = given | {"tensors": [part for part in given["tensors"] if shape_of(part) != (0,)]}
    if name.startswith("aten::"):
        given = {key: arg for key, arg in given.items() if key == "keepdim" or key not in _SAID_BY_THE_RESULT}
    return [_other(name, given, read)]


@functools.cache
def _name(op: Any) -> str:
    return operators.packet_name(op) if isinstance(op, OpOverload) else ITEM if op is operator.getitem else op_name(op)


@functools.cache
def is_pointwise(op: OpOverload) -> bool:
    schema = operators.schema_of(op)
    tagged = torch.Tag.pointwise in op.tags or op is torch.ops.aten.masked_fill.Tensor
    return tagged and traits.is_aten(op) and not schema.is_mutable and len(schema.returns) == 1


@functools.cache
def _parameters(op: OpOverload) -> tuple[dict[str, Any], frozenset[str]]:
    """Return each parameter's default, and the names of those that are options and not operands."""
    parameters = operators.schema_of(op).arguments
    options = frozenset(parameter.name for parameter in parameters if parameter.kwarg_only or parameter.name == "alpha")
    return {parameter.name: parameter.default_value for parameter in parameters}, options


def _arguments(node: fx.Node, op: OpOverload) -> dict[str, Any]:
    if wrappers.wrapped_op(node) is not None:
        return arguments(node)
    defaults, _ = _parameters(op)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def _pointwise(name: str, op: OpOverload, given: dict[str, Any], read: Read) -> list[Form]:
    _, option_names = _parameters(op)
    options = {key: _option(arg) for key, arg in given.items() if key in option_names and arg is not None}
    operands = tuple(_operand(arg, read) for key, arg in given.items() if key not in option_names)
    if name == "aten::rsub":
        name, operands = "aten::sub", operands[::-1]
    alpha = options.get("alpha", 1)
    commutes = name in _COMMUTATIVE and type(alpha) in (int, float) and alpha == 1
    forms = [Form(name, "pointwise", operands, options, commutes)]
    first, last = operands[0], operands[-1]
    if name == _MUL and first is last:
        forms.append(Form(_POW, "pointwise", (first, 2)))
    elif name == _POW and type(last) in (int, float) and last == 2:
        forms.append(Form(_MUL, "pointwise", (first, first)))
    elif name == _POW and type(last) in (int, float) and last in _ROOTS:
        forms.append(Form(_ROOTS[last], "pointwise", (first,)))
    forms.extend(Form(_POW, "pointwise", (first, power)) for power, root in _ROOTS.items() if root == name)
    return forms


def _product_and_sum(node: fx.Node, given: dict[str, Any], read: Read) -> Form:
    """Read `addmm` as `alpha * (left @ right) + beta * bias`, with the idle parts left out."""

    def inner(form: Form, value: Any) -> Ref:
        return Ref(None, Term(node, [form]), value)

    bias, left, right = map(read, list(given.values())[:3])
    alpha, beta = _option(given["alpha"]), _option(given["beta"])
    product = Form(MATMUL, "matmul", (left, right))
    if str(alpha) not in ("1", "1.0"):
        product = Form(_MUL, "pointwise", (inner(product, value_of(node)), alpha), commutes=True)
    if str(beta) in ("0", "0.0"):
        return product
    if str(beta) not in ("1", "1.0"):
        bias = inner(Form(_MUL, "pointwise", (bias, beta), commutes=True), bias.value)
    return Form(_ADD, "pointwise", (inner(product, value_of(node)), bias), {"alpha": 1}, commutes=True)


def _other(name: str, given: dict[str, Any], read: Read) -> Form:
    operands: list[Any] = []
    options: dict[str, Any] = {}
    for key, arg in given.items():
        items = arg if isinstance(arg, (list, tuple)) else [arg]
        if any(isinstance(item, View) or _is_tensor(item) for item in items):
            operands.extend(_operand(item, read) for item in items)
            options[key] = f"{len(items)} tensors" if items is arg else "a tensor"
        else:
            options[key] = _option(arg)
    return Form(name, "other", tuple(operands), options)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and not isinstance(value_of(argument), (int, float, SymInt, SymFloat))


def _operand(argument: Any, read: Read) -> Any:
    return read(argument) if _is_tensor(argument) else argument if isinstance(argument, View) else _option(argument)


def _option(argument: Any) -> Any:
    return [_option(item) for item in argument] if isinstance(argument, (list, tuple)) else value_of(argument)
