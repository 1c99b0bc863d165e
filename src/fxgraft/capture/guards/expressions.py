"""What each of Dynamo's guards looks at, as Python expressions to try on another layer or in another process.

Each is at least as strict as the guard that it stands for.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import Guard, Source

from fxgraft.capture import sources


class UnknownGuard(Exception):
    """A guard has no expression here."""


@dataclass(frozen=True)
class GuardExpr:
    """One expression, with `{0}` for the guarded value, and how to compare what it gives.

    That is `is`, `==`, `function` or `tensor`; or `once`, which is `==` at a warm start and not at each call.
    """

    expression: str
    comparison: str


_TYPE = GuardExpr("type({0})", "is")
_ITSELF = GuardExpr("{0}", "is")
_LENGTH = GuardExpr("len({0})", "==")
KEYS = GuardExpr("list({0})", "==")
TENSOR = GuardExpr("{0}", "tensor")

_LOOKS = {
    "TYPE_MATCH": (_TYPE,),
    "SEQUENCE_LENGTH": (_TYPE, _LENGTH),
    "EMPTY_NN_MODULE_HOOKS_DICT": (_LENGTH,),
    **dict.fromkeys(["DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"], (_TYPE, KEYS)),
    **dict.fromkeys(["ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"], (_TYPE, KEYS)),
    "NATIVE_METHOD_MATCH": (_ITSELF,),
    "DICT_VERSION": (_TYPE, GuardExpr("list({0}.items())", "==")),
    "TUPLE_ITERATOR_LEN": (_TYPE, GuardExpr("___tuple_iterator_len({0})", "==")),
    "NOT_NONE_MATCH": (GuardExpr("({0} is None)", "is"),),
    "WEAKREF_ALIVE": (GuardExpr("({0} is None)", "is"),),
    "TENSOR_MATCH": (TENSOR,),
    **dict.fromkeys(["ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"], (_ITSELF,)),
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
"""Guards on no value, which `state` covers."""
SIZES = "SHAPE_ENV"


def looks(guard: Guard, values: sources.Evaluator) -> list[tuple[Source, GuardExpr]]:
    source: Any = guard.originating_source
    if guard.create_fn_name() == "HASATTR" and not hasattr(guard.create_fn, "keywords"):
        source = sources.unwrapped(source)  # In torch 2.11 it is the attribute's, which may be missing.
        return [(source.base, GuardExpr(_ATTRIBUTE["HASATTR"] % _braced(getattr(source, "member", "__code__")), "is"))]
    return [(source, each) for each in _looks(guard, values.value(source) if guard.name else None)]


def _looks(guard: Guard, value: Any) -> tuple[GuardExpr, ...]:
    kind = guard.create_fn_name()
    if kind == "TYPE_MATCH" and holds_hooks(guard) and isinstance(value, dict):
        return _TYPE, KEYS
    if kind in ("FAKE_SCRIPT_TYPE_MATCH", "OPAQUE_OBJ_GUARD_FN_MATCH") and sources.is_process_group(value):
        return (GuardExpr("___group_facts({0})", "=="),)
    if kind in _LOOKS:
        return _LOOKS[kind]
    if kind in _VALUE:
        return (_ITSELF,) if value is None or type(value) is bool else (_TYPE, GuardExpr("{0}", "=="))
    if kind in ("CLOSURE_MATCH", "FUNCTION_CODE_MATCH"):
        return (GuardExpr("{0}", "function"),) if hasattr(value, "__globals__") else (_ITSELF,)
    if kind in _MEMBER or kind in _ATTRIBUTE:
        given = guard.create_fn.keywords  # type: ignore[attr-defined]
        return (
            contains(given["key"]) if kind in _MEMBER else GuardExpr(_ATTRIBUTE[kind] % _braced(given["attr"]), "is"),
        )
    raise UnknownGuard(f"Dynamo has a {kind} guard on {guard.name or 'the call'}")


def contains(key: Any) -> GuardExpr:
    return GuardExpr(f"({_braced(key)} in {{0}})", "is") if type(key) in (str, bytes, int, bool, type(None)) else KEYS


def _braced(literal: Any) -> str:
    return repr(literal).replace("{", "{{").replace("}", "}}")


def holds_hooks(guard: Guard) -> bool:
    """Whether the value is a table of hooks. Dynamo does not notice one that is added after the capture."""
    return guard.name.endswith("_hooks") and guard.create_fn_name() in ("TYPE_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT")


def same_object(guard: Guard) -> Source | None:
    """For a guard that two sources give one object, the other source."""
    return guard.create_fn.keywords["source_b"] if guard.create_fn_name() == "DUPLICATE_INPUT" else None  # type: ignore[attr-defined]


def tensor_kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What is guarded of a tensor, less its sizes and strides."""
    marks = [getattr(tensor, f"_dynamo_{name}", None) for name in _MARKS]
    keys = str(torch._C._dispatch_keys(tensor))
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.dim(), keys, marks


_MARKS = ("dynamic_indices", "weak_dynamic_indices", "unbacked_indices", "strict_unbacked_indices", "static_indices")


def agree(look: GuardExpr, first: Any, second: Any) -> bool:
    """Whether two results of the look's expression are the same to a guard."""
    if first is second:
        return True
    if look.comparison == "tensor":
        layouts = [(each.shape, each.stride()) for each in (first, second) if isinstance(each, torch.Tensor)]
        return len(layouts) == 2 and layouts[0] == layouts[1] and tensor_kind(first) == tensor_kind(second)
    if look.comparison == "function":
        same_code = first.__code__ is getattr(second, "__code__", None)
        return same_code and first.__globals__ is second.__globals__ and _unguarded(first) == _unguarded(second)
    return look.comparison == "==" and (first == second) is True and repr(first) == repr(second)


def _unguarded(function: Any) -> list[Any]:
    """Which attributes it has, and its defaults, which torch 2.11 does not guard."""
    return [*vars(function), *map(id, [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])]
