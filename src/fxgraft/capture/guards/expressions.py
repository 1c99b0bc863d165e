"""What each of Dynamo's guards looks at, as Python expressions to try on another layer or in another process.

Each is at least as strict as the guard that it stands for.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import Guard, Source

from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.capture import sources


@dataclass(frozen=True)
class GuardExpr:
    """Holds an expression, with `{0}` for the guarded value, and how to compare what it gives.

    That is `is`, `==`, `function` or `tensor`; or `once`, which is `==` at a warm start and not at each call.
    """

    expression: str
    comparison: str


SourcedExpr = tuple[Source, GuardExpr]

TYPE = GuardExpr("type({0})", "is")
ITSELF = GuardExpr("{0}", "is")
_LENGTH = GuardExpr("len({0})", "==")
KEYS = GuardExpr("list({0})", "==")
EQUAL = GuardExpr("{0}", "==")
TENSOR = GuardExpr("{0}", "tensor")
METADATA = GuardExpr("{0}.__tensor_flatten__()", "==")
DISPATCH = GuardExpr("___library_key(type({0}))", "once")
"""What a tensor subclass does with each op, which AOTAutograd traces with no guard."""

_EXPRS = {
    "TYPE_MATCH": (TYPE,),
    "SEQUENCE_LENGTH": (TYPE, _LENGTH),
    "EMPTY_NN_MODULE_HOOKS_DICT": (_LENGTH,),
    **dict.fromkeys(["DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"], (TYPE, KEYS)),
    **dict.fromkeys(["ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"], (TYPE, KEYS)),
    "DICT_VERSION": (TYPE, GuardExpr("list({0}.items())", "==")),
    "TUPLE_ITERATOR_LEN": (TYPE, GuardExpr("___tuple_iterator_len({0})", "==")),
    **dict.fromkeys(["NOT_NONE_MATCH", "WEAKREF_ALIVE"], (GuardExpr("({0} is None)", "is"),)),
    "NATIVE_METHOD_MATCH": (ITSELF,),
    "TENSOR_MATCH": (TENSOR,),
    "TENSOR_SUBCLASS_METADATA_MATCH": (TYPE, METADATA),
    **dict.fromkeys(["ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"], (ITSELF,)),
}
_VALUE = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "CONSTANT_SUBCLASS_MATCH")
_ATTRIBUTE = {"HASATTR": "hasattr({0}, %s)", "NOT_PRESENT_IN_GENERIC_DICT": "(%s in {0}.__dict__)"}
_MEMBER = ("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS")
GLOBAL = (
    "GRAD_MODE",
    "DETERMINISTIC_ALGORITHMS",
    "GLOBAL_STATE",
    "TORCH_FUNCTION_STATE",
    "DEFAULT_DEVICE",
    "FX_ANNOTATION",
    "FUNCTORCH_STACK_MATCH",
    "DUAL_LEVEL",
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
)
"""Guards on no value, which `global_state` covers."""
SIZES = "SHAPE_ENV"


def exprs_of(guard: Guard, values: sources.Evaluator) -> list[SourcedExpr]:
    source: Any = guard.originating_source
    if guard.create_fn_name() == "HASATTR" and not hasattr(guard.create_fn, "keywords"):
        source = sources.unwrapped(source)  # In torch 2.11 it is the attribute's, which may be missing.
        return [(source.base, _has_attribute("HASATTR", getattr(source, "member", "__code__")))]
    return [(source, expr) for expr in _exprs(guard, values.value(source) if guard.name else None)]


def _exprs(guard: Guard, value: Any) -> tuple[GuardExpr, ...]:
    kind = guard.create_fn_name()
    if kind == "TYPE_MATCH" and holds_hooks(guard) and isinstance(value, dict):
        return TYPE, KEYS
    if kind in ("FAKE_SCRIPT_TYPE_MATCH", "OPAQUE_OBJ_GUARD_FN_MATCH") and sources.is_process_group(value):
        return (GuardExpr("___group_facts({0})", "=="),)
    if kind in _EXPRS:
        return _EXPRS[kind]
    if kind in _VALUE:
        return (ITSELF,) if value is None or type(value) is bool else (TYPE, EQUAL)
    if kind in ("CLOSURE_MATCH", "FUNCTION_CODE_MATCH"):
        return (GuardExpr("{0}", "function"),) if hasattr(value, "__globals__") else (ITSELF,)
    if kind in _MEMBER or kind in _ATTRIBUTE:
        given = guard.create_fn.keywords  # type: ignore[attr-defined]
        return (contains(given["key"]) if kind in _MEMBER else _has_attribute(kind, given["attr"]),)
    if not kind.isidentifier():  # One of ours, named by what it tests.
        raise Unkeyable(f"no other process can check that {kind}")
    raise Unkeyable(f"Dynamo has a {kind} guard on {guard.name or 'the call'}")


def contains(key: Any) -> GuardExpr:
    return GuardExpr(f"({_braced(key)} in {{0}})", "is") if type(key) in (str, bytes, int, bool, type(None)) else KEYS


def _has_attribute(kind: str, name: str) -> GuardExpr:
    return GuardExpr(_ATTRIBUTE[kind] % _braced(name), "is")


def _braced(literal: Any) -> str:
    return repr(literal).replace("{", "{{").replace("}", "}}")


def holds_hooks(guard: Guard) -> bool:
    """Return whether a guard is on a table of hooks. Dynamo does not notice a hook that is added later."""
    return guard.name.endswith("_hooks") and guard.create_fn_name() in ("TYPE_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT")


def same_object(guard: Guard) -> Source | None:
    """Return the other source of a guard that two sources give one object, and None for any other guard."""
    return guard.create_fn.keywords["source_b"] if guard.create_fn_name() == "DUPLICATE_INPUT" else None  # type: ignore[attr-defined]


def tensor_kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return what is guarded of a tensor, less its sizes and strides."""
    marks = [getattr(tensor, f"_dynamo_{name}", None) for name in _MARKS]
    keys = str(torch._C._dispatch_keys(tensor))
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.dim(), keys, marks


_MARKS = ("dynamic_indices", "weak_dynamic_indices", "unbacked_indices", "strict_unbacked_indices", "static_indices")


def agree(expr: GuardExpr, first: Any, second: Any) -> bool:
    """Return whether two results of an expression are the same to its guard."""
    if first is second:
        return True
    if expr.comparison == "tensor":
        layouts = [(value.shape, value.stride()) for value in (first, second) if isinstance(value, torch.Tensor)]
        return len(layouts) == 2 and layouts[0] == layouts[1] and tensor_kind(first) == tensor_kind(second)
    if expr.comparison == "function":
        same_code = first.__code__ is getattr(second, "__code__", None)
        return same_code and first.__globals__ is second.__globals__ and _unguarded(first) == _unguarded(second)
    return expr.comparison == "==" and (first == second) is True and repr(first) == repr(second)


def _unguarded(function: Any) -> list[Any]:
    """Return a function's attribute names, and its defaults, which torch 2.11 does not guard."""
    return [*vars(function), *map(id, [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])]
