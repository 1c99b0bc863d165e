"""Which attributes the traced code asks for, seen in its bytecode and not in Dynamo's guards, which leave some out.

Python code can read an attribute only by naming it, or by handing the object to code that is not traced. The first is
logged by name. The second counts as a read of everything, unless the callee is known to look at no attribute.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationNew
from torch._dynamo.variables.functions import BaseUserFunctionVariable
from torch._dynamo.variables.lazy import LazyVariableTracker

from fxgraft.capture.reuse.indexed import is_index
from fxgraft.capture.reuse.layer_calls import is_constant

_ACCESSES = [
    dis.opmap[name] for name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR") if name in dis.opmap
]
_INLINED = (
    BaseUserFunctionVariable,
    variables.UnspecializedNNModuleVariable,
    variables.UserDefinedClassVariable,
    variables.FunctoolsPartialVariable,
    variables.PolyfilledFunctionVariable,
)
_READ_NO_ATTRIBUTE = (isinstance, type, super, callable, len, iter, enumerate, zip, reversed, list, tuple)
_PLAIN_DUNDERS = ("__class__", "__call__")

_LAYOUT = frozenset(
    {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "is_contiguous"}
    | {"dtype", "type", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "result_type"}
    | {"device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "requires_grad"}
    | {"layout", "is_sparse", "is_nested", "is_quantized", "is_mkldnn", "is_conj", "is_same_size"}
    | {"T", "mT", "H", "mH", "real", "imag", "data", "__class__", "is_tensor", "is_tensor_like"}
    | {"has_torch_function", "has_torch_function_unary", "has_torch_function_variadic", "_has_torch_function"}
    | {"_has_torch_function_unary", "_has_torch_function_variadic", "_check", "_assert"}
)
"""The questions about a tensor that its dtype, device, sizes, strides and `requires_grad` answer."""


class AttributeReads:
    """Logs the reads of one capture. `on_unclear` is told of a read of a tensor that its layout does not answer."""

    def __init__(self, on_unclear: Callable[[Any, str], None]) -> None:
        self._on_unclear = on_unclear
        self._results: dict[tuple[type, str], list[Any]] = {}
        self._read_whole: set[type] = set()

    def watch(self, tx: Any) -> None:
        """Log the reads of one frame."""
        tx.dispatch_table = table = list(tx.dispatch_table)
        for opcode in _ACCESSES:
            table[opcode] = functools.partial(self._access, table[opcode])
        tx.call_function = functools.partial(self._call, tx)

    def is_read_whole(self, kind: type) -> bool:
        """Return whether a module of this class went where its reads cannot be followed."""
        return kind in self._read_whole

    def would_be_seen(self, kind: type, name: str, value: Any) -> bool:
        """Return whether the attribute was read, unless it is an integer that was only passed on as an index."""
        results = self._results.get((kind, name), ())
        return bool(results) and not (type(value) is int and all(map(is_index, results)))

    def _access(self, handler: Callable[[Any, Any], None], tx: Any, instruction: Any) -> None:
        owner, result = tx.stack[-1], None
        try:
            handler(tx, instruction)
            result = None if instruction.opname == "STORE_ATTR" else tx.stack[-1]
        finally:
            self._note(owner, instruction.argval, result)
        if instruction.opname == "STORE_ATTR" and _is_tensor(owner):
            self._on_unclear(tx, f"it assigns to a tensor's {instruction.argval}")
        elif _is_tensor(owner):
            self._require_layout_attribute(tx, instruction.argval)

    def _call(self, tx: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        callee = _realized(function)
        is_builtin = type(callee).__name__.endswith("BuiltinVariable")  # Many have a class of their own.
        target = callee.as_python_constant() if is_builtin else None
        try:
            type(tx).call_function(tx, function, args, kwargs)
        finally:
            if (target is getattr or target is hasattr) and len(args) > 1 and is_constant(args[1].unwrap()):
                self._note(args[0], args[1].value, None)
            elif not (isinstance(callee, _INLINED) or target in _READ_NO_ATTRIBUTE or _only_holds(callee)):
                self._read_whole.update(map(type, _modules_in([*args, *kwargs.values()])))
        if target is getattr and _is_tensor(args[0]):
            self._require_layout_attribute(tx, args[1].as_python_constant())
        elif target is setattr and _is_tensor(args[0]):
            self._on_unclear(tx, "it assigns to an attribute of a tensor")
        elif (name := _tensor_query(callee, args)) and name not in _LAYOUT:
            answer = tx.stack[-1].unwrap()
            if is_constant(answer) and answer.value is not None:
                self._on_unclear(tx, f"it asks a tensor for {name}")

    def _note(self, owner: Any, name: str, result: Any) -> None:
        kinds = [torch.Tensor] if _is_tensor(owner) else map(type, _modules_in([owner], nested=False))
        for kind in kinds:
            self._results.setdefault((kind, name), []).append(result)
            if name.startswith("__") and name not in _PLAIN_DUNDERS:
                self._read_whole.add(kind)

    def _require_layout_attribute(self, tx: Any, name: str) -> None:
        member = getattr(torch.Tensor, name, callable)
        if name not in _LAYOUT and not callable(member):
            self._on_unclear(tx, f"it reads a tensor's {name}")


def _realized(variable: Any) -> Any:
    return variable.realize() if issubclass(type(variable), LazyVariableTracker) else variable


def _is_tensor(variable: Any) -> bool:
    return issubclass(type(variable.unwrap()), variables.TensorVariable)


def _only_holds(callee: Any) -> bool:
    """Return whether it is `object.__new__`, or a method of a list, a dict or a set."""
    owner = vars(callee).get("obj")
    if owner is None:
        return False
    return vars(callee).get("name") == "__new__" or _realized(owner).python_type_name() in ("list", "dict", "set")


def _tensor_query(callee: Any, args: Sequence[Any]) -> str | None:
    """Return the name of a tensor's method, or of a function of torch's that is given a tensor."""
    if isinstance(callee, variables.TorchInGraphFunctionVariable):
        return getattr(callee.value, "__name__", "a value") if any(map(_is_tensor, args)) else None
    owner = vars(callee).get("obj")
    return vars(callee).get("name") if owner is not None and _is_tensor(owner) else None


def _modules_in(values: Sequence[Any], nested: bool = True) -> Iterator[torch.nn.Module]:
    for value in values:
        variable = value.unwrap()
        if issubclass(type(variable), LazyVariableTracker):
            held = variable.peek_value()
        elif isinstance(variable, variables.SuperVariable) and variable.objvar is not None:
            held = next(_modules_in([variable.objvar]), None)
        else:
            is_new = isinstance(variable.mutation_type, AttributeMutationNew)  # Such as a slice of a ModuleList.
            held = None if is_new else vars(variable).get("value")
            if nested and isinstance(variable, variables.BaseListVariable):
                yield from _modules_in(variable.items)
        if isinstance(held, torch.nn.Module):
            yield held
