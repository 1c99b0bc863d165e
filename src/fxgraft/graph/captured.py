"""Which ATen op a call in a captured graph stands for: `torch.add(x, y)`, `x.add(y)` and `x + y` are `aten::add`."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxgraft._torch import fakes, graph_modules, operators
from fxgraft._torch.operators import OpOverload, OpOverloadPacket

_SAME = ("add", "sub", "mul", "pow", "matmul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_RENAMED = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
}
_PLAIN = {**{name: name for name in _SAME}, **_RENAMED}
_IN_PLACE = {f"i{name}": f"{op}_" for name, op in _PLAIN.items() if hasattr(operator, f"i{name}")}
_OPERATORS = {getattr(operator, f"__{name}__"): f"aten::{op}" for name, op in {**_PLAIN, **_IN_PLACE}.items()}
_DUNDERS = {
    **{f"__{name}__": op for name, op in {**_PLAIN, **_IN_PLACE}.items()},
    **{f"__r{name}__": _PLAIN[name] for name in ("add", "mul")},
}
_COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_to_all_single": "all_to_all_single",
    **{f"all_gather{suffix}": "all_gather_into_tensor" for suffix in ("", "_tensor", "_into_tensor", "_single")},
    **{f"reduce_scatter{suffix}": "reduce_scatter_tensor" for suffix in ("_tensor", "_single")},
}
_PYTHON_KEYWORDS = {"input": "self", "axis": "dim", "keepdims": "keepdim"}
_CONVERSIONS = ("float", "double", "half", "bfloat16", "bool", "int", "long", "short", "byte", "type", "cpu", "cuda")
_ON_SIZES = (torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_int, torch.sym_not, torch.sym_ite, torch.sym_sum)
_PURE_MODULES = ("_operator", "math", "torch.nn.functional", "torch.functional")
_KNOWN_HOMES = ("torch", "_operator", "builtins", "math")
_UNKNOWN = object()


def aten_name(function: Callable[..., Any]) -> str | None:
    """Return the op that one of torch's Python functions or methods stands for."""
    if str(getattr(function, "__module__", "")).startswith("torch.distributed."):
        collective = _COLLECTIVES.get(getattr(function, "__name__", ""))
        return collective and f"_c10d_functional::{collective}"
    name = operators.torch_function_name(function)
    return None if name is None else _aten(name)


def packet_called(node: Node) -> str | None:
    """Return the `namespace::name` of the op behind a call whose target is not an overload."""
    target = node.target
    if isinstance(target, str):
        return _aten(target) if node.op == "call_method" and _may_be_tensor(node.args[0]) else None
    if isinstance(target, OpOverloadPacket):
        return operators.packet_name(target)
    if inspect.isbuiltin(target) and target in _OPERATORS:
        return _OPERATORS[target] if any(map(_may_be_tensor, node.args)) else None
    name = aten_name(target)
    if name is not None and inspect.isfunction(target) and _by_signature(node).get("inplace") is True:
        return _aten(f"{target.__name__}_") or name
    return name


def is_plain_op(node: Node) -> bool:
    """Return whether a captured call is known to do nothing but what the dispatcher sees.

    That leaves out modes, hooks, version counters, changes of metadata, and Python that Dynamo did not trace.
    """
    target = node.target
    if node.op not in ("call_function", "call_method") or changes_metadata(node):
        return False
    if isinstance(target, (OpOverload, OpOverloadPacket)) or target is getattr or target is graph_modules.LOG_USAGE:
        return True
    if isinstance(target, str):
        return target in _CONVERSIONS or target in _DUNDERS or _gives_values(_aten(target))
    if not is_importable(target):
        return False
    return target.__module__ in _PURE_MODULES or target in _ON_SIZES or _gives_values(aten_name(target))


def changes_metadata(node: Node) -> bool:
    """Return whether a captured call changes a tensor in place other than in its values, as `t_` and `set_` do."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return node.op.startswith("call_") and _changes_metadata(str(name).partition(".")[0])


def is_importable(target: Any) -> bool:
    """Return whether a function is one of torch's or Python's, found under its own name and so closed over nothing."""
    if operators.is_numpy_call(target):
        return True
    if (owner := getattr(target, "__objclass__", None)) is not None:
        return owner.__module__.partition(".")[0] in _KNOWN_HOMES
    home, name = str(getattr(target, "__module__", None) or "torch"), getattr(target, "__name__", "")
    named = inspect.isbuiltin(target) or getattr(sys.modules.get(home), name, None) is target
    return home.partition(".")[0] in _KNOWN_HOMES and named


@functools.cache
def _changes_metadata(name: str) -> bool:
    tags = [tag for overload in operators.overloads_of(_aten(name)) for tag in overload.tags]
    return torch.Tag.inplace_view in tags or name in ("requires_grad_", "set_data")


@functools.cache
def _gives_values(name: str | None) -> bool:
    """Return whether an op has results. One with none, such as `retain_grad`, is called for something else."""
    return any(operators.schema_of(overload).returns for overload in operators.overloads_of(name))


def overloads_called(node: Node) -> list[OpOverload]:
    """Return the overloads that a call, captured or lowered, may run."""
    if node.op not in ("call_function", "call_method"):
        return []
    return operators.overloads_of(node.target if isinstance(node.target, OpOverload) else packet_called(node))


def resolve(node: Node) -> tuple[OpOverload | None, dict[str, Any] | None]:
    """Return the overload that a captured call reaches, and its arguments by name; None for what cannot be told."""
    name = packet_called(node)
    overloads = operators.overloads_of(name)
    named = _by_signature(node) if inspect.isfunction(node.target) else None
    if name is None or not overloads:
        return None, named
    numbers = not isinstance(node.target, OpOverloadPacket) and operators.takes_numbers_as_tensors(name)
    for overload in sorted(overloads, key=lambda op: operators.overload_name(op) not in ("default", "Tensor")):
        bound, parameters = _bind(overload, node, named), operators.schema_of(overload).arguments
        if bound is not None and all(_fits(parameter.type, bound[parameter.name], numbers) for parameter in parameters):
            return overload, bound
    plain = [overload for overload in overloads if operators.overload_name(overload) == "default"]
    if plain and (named is not None or len(overloads) == 1):
        return plain[0], named or _bind(plain[0], node, None)
    return None, named


@functools.cache
def _aten(name: str) -> str | None:
    qualified = f"aten::{_DUNDERS.get(name, name)}"
    return qualified if operators.find_packet(qualified) is not None else None


def _by_signature(node: Node) -> dict[str, Any]:
    try:
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return dict(node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _bind(overload: OpOverload, node: Node, named: dict[str, Any] | None) -> dict[str, Any] | None:
    arguments = operators.schema_of(overload).arguments
    names = {argument.name for argument in arguments}
    given = node.kwargs if named is None else named
    kwargs = {key if key in names else _PYTHON_KEYWORDS.get(key, key): value for key, value in given.items()}
    if named is not None:  # A Python wrapper has parameters of its own, such as `inplace`.
        return operators.bind(overload, (), {key: value for key, value in kwargs.items() if key in names})
    args = node.args
    positional = [argument for argument in arguments if not argument.kwarg_only]
    last = len(positional) - 1
    if 0 <= last < len(args) and operators.is_list(positional[last]) and _is_number(_value(args[last])):
        args = (*args[:last], list(args[last:]))  # x.view(2, 3)
    return operators.bind(overload, args, kwargs)


def _value(argument: Any) -> Any:
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("example_value", argument.meta.get("val", _UNKNOWN))


def _may_be_tensor(argument: Any) -> bool:
    value = _value(argument)
    return value is _UNKNOWN or isinstance(value, torch.Tensor)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex, *fakes.SYMBOLIC))


def _fits(kind: Any, argument: Any, numbers_as_tensors: bool) -> bool:
    value = _value(argument)
    if value is _UNKNOWN:
        return True
    if isinstance(kind, torch.OptionalType):
        return value is None or _fits(kind.getElementType(), argument, numbers_as_tensors)
    if isinstance(kind, torch.ListType):
        if isinstance(value, (list, tuple)):
            return all(_fits(kind.getElementType(), item, False) for item in value)
        return _is_number(value) and _fits(kind.getElementType(), value, False)
    if isinstance(kind, torch.TensorType):
        return isinstance(value, torch.Tensor) or (numbers_as_tensors and _is_number(value))
    if isinstance(kind, torch.StringType):
        return isinstance(value, str)
    if isinstance(kind, torch.BoolType):
        return isinstance(value, (bool, torch.SymBool))
    if kind.kind() == "DeviceObjType":
        return isinstance(value, (str, int, torch.device))
    return value is not None and not isinstance(value, (torch.Tensor, list, tuple, str, torch.device))
