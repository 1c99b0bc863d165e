"""Dispatcher ops as objects: their types, schemas and names, and the Python functions that stand for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

_FUNCTION_HOMES = ("torch", "torch.nn.functional", "torch.functional", "torch._tensor")
_BUILTIN_HOMES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
TORCH_NAMESPACES = {"aten", "prims", "prim", "mkldnn", "mkl", "inductor"}
TORCH_NAMESPACES |= {"c10d", "c10d_functional", "_c10d_functional"}


def is_custom(op: Any) -> bool:
    """Return whether `op` is a dispatcher op that is not torch's own."""
    return isinstance(op, OpOverload) and op.namespace not in TORCH_NAMESPACES


def schema_of(overload: OpOverload) -> torch.FunctionSchema:
    return overload._schema


def written_arguments(overload: OpOverload) -> list[torch.Argument]:
    """Return the arguments that the schema marks as written."""
    return [argument for argument in overload._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def packet_name(op: OpOverload | OpOverloadPacket) -> str:
    """Return the op's `namespace::name`, with no overload."""
    return op._schema.name if isinstance(op, OpOverload) else op._qualified_op_name


def overload_name(overload: OpOverload) -> str:
    return overload._overloadname


def find_packet(name: str) -> OpOverloadPacket | HigherOrderOperator | None:
    """Return the op called `namespace::name`, if there is one."""
    namespace, _, base = name.partition("::")
    found = getattr(getattr(torch.ops, namespace, None), base, None) if namespace and base else None
    return found if isinstance(found, (OpOverloadPacket, HigherOrderOperator)) else None


def overloads_of(op: Any) -> list[OpOverload]:
    """Return the overloads that an overload, a packet or a packet's name stands for, and none for anything else."""
    op = find_packet(op) if isinstance(op, str) else op
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def is_dispatched(op: OpOverload) -> bool:
    """Return False for an overload that only TorchScript has, such as `aten::add.int`."""
    return torch._C._dispatch_has_kernel(op.name())


def has_python_kernel(op: OpOverload) -> bool:
    """Return whether `torch.library` has registered a function for the op that a call on real tensors could run."""
    keys = "", "CPU", "Autograd", "AutogradCPU", "ADInplaceOrView", "BackendSelect", "CompositeExplicitAutograd"
    return any(f"{op.name().replace('::', '/')}/{key}" in torch.library._impls for key in keys)


def is_composite(op: OpOverload) -> bool:
    """Return whether tracing opens `op` by itself."""
    return is_dispatched(op) and op._can_decompose()


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Return a function that computes `op` from other ops. It may return `NotImplemented`."""
    return decomposition_table.get(op) or (op.decompose if is_composite(op) else None)


def all_op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def custom_op_overload(value: object) -> OpOverload | None:
    """Return the overload behind what `torch.library.custom_op` returns."""
    return value._opoverload if isinstance(value, CustomOpDef) else None


def is_op(value: object) -> bool:
    """Return whether a value is an overload, a packet, an `fg.op` or a `custom_op`."""
    is_own = "overload" in getattr(value, "__dict__", ()) and isinstance(vars(value)["overload"], OpOverload)
    return isinstance(value, (OpOverload, OpOverloadPacket, CustomOpDef)) or (is_own and hasattr(value, "traced_parts"))


def torch_function_name(function: object) -> str | None:
    """Return the name of one of torch's own tensor functions or methods, and None for any other callable."""
    is_method = getattr(function, "__objclass__", None) is torch._C.TensorBase
    if is_method or getattr(function, "__module__", None) in _FUNCTION_HOMES + _BUILTIN_HOMES:
        return getattr(function, "__name__", None)
    return None


def is_numpy_call(target: object) -> bool:
    """Return whether a captured call's target is Dynamo's wrapper around torch's version of a NumPy function."""
    return type(target).__module__ == "torch._dynamo.utils" and type(target).__name__.startswith("numpy_")


@functools.cache
def takes_numbers_as_tensors(name: str) -> bool:
    """Return whether the Python function for this ATen op hands a number to its Tensor overload, as `x + 1` does."""
    return torch._C._should_allow_numbers_as_tensors(name.partition("::")[2])


def is_list(argument: torch.Argument) -> bool:
    kind: Any = argument.type
    return isinstance(kind.getElementType() if isinstance(kind, torch.OptionalType) else kind, torch.ListType)


def bind(overload: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a call's arguments by schema name with defaults filled in, or None if they do not fit the schema."""
    arguments = overload._schema.arguments
    positional = [argument.name for argument in arguments if not argument.kwarg_only]
    given = dict(zip(positional, args, strict=False))
    if len(args) > len(positional) or given.keys() & kwargs.keys():
        return None
    given.update(kwargs)
    bound = {}
    for argument in arguments:
        if argument.name in given:
            bound[argument.name] = given.pop(argument.name)
        elif argument.has_default_value():
            bound[argument.name] = argument.default_value
        else:
            return None
    return None if given else bound


def unbind(overload: OpOverload, bound: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split arguments by schema name into the positional and the keyword-only ones."""
    arguments = overload._schema.arguments
    args = tuple(bound[argument.name] for argument in arguments if not argument.kwarg_only)
    return args, {argument.name: bound[argument.name] for argument in arguments if argument.kwarg_only}
