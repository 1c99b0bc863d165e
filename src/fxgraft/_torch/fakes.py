"""Fake tensors, symbolic sizes and the guards on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import symbolic_shapes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["FakeTensor", "FakeTensorMode", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Size: TypeAlias = Any  # An int, or a sympy expression.


def to_sympy(number: Any) -> Any:
    """Return a symbolic number as a sympy expression, or as a Python number where it is fixed. This adds no guard."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    return expression if expression.free_symbols else number.node.pytype(expression)


def hint(number: Any) -> Any:
    """Return the value that a number has in the call being compiled; None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def symbols_in(value: Any) -> list[sympy.Symbol]:
    """Return the symbols in a value's sizes and strides, in a fixed order, with repeats."""
    if isinstance(value, torch.Tensor):
        if not value._has_symbolic_sizes_strides:
            return []
        value = [*value.shape, *(value.stride() if value.layout == torch.strided else ()), value.storage_offset()]
    if isinstance(value, (list, tuple)):
        return [symbol for item in value for symbol in symbols_in(item)]
    return sorted(value.node.expr.free_symbols, key=lambda symbol: symbol.name) if isinstance(value, SYMBOLIC) else []


def hints_in(values: Sequence[Any]) -> dict[sympy.Symbol, Any]:
    """Return the value in this call of each symbol in some fake values; None for one that depends on data."""
    numbers = [size for value in values for size in (value.shape if torch.is_tensor(value) else [value])]
    env: Any = next(
        (number.node.shape_env for number in numbers if isinstance(number, SYMBOLIC)), mode_of(values).shape_env
    )
    return {symbol: env.backed_var_to_val.get(symbol) for symbol in symbols_in(values)}


def symbolic_numbers(mode: FakeTensorMode, hints: Mapping[sympy.Symbol, Any]) -> Callable[[Any], Any]:
    """Make new symbols with these values, and return what turns an expression in the old ones into a `SymInt`."""
    from torch._dynamo.source import ConstantSource

    env: Any = mode.shape_env
    dynamic = symbolic_shapes.DimDynamic.DYNAMIC
    new = {old: env.create_symbol(int(value), ConstantSource(str(old)), dynamic) for old, value in hints.items()}
    return lambda size: (
        env.create_symintnode(size.xreplace(new), hint=int(size.xreplace(hints)))
        if isinstance(size, sympy.Expr)
        else size
    )


def depends_on_data(value: Any) -> bool:
    return any(symbol.name.startswith(("u", "zuf")) for symbol in symbols_in(value))


def storage_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


storage_address: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


has_inner_tensors: Callable[[Any], bool] = is_traceable_wrapper_subclass


def was_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or tensor._version > 0


def specialise(number: torch.SymFloat) -> None:
    symbolic_shapes.guard_float(number)


def mode_of(values: Iterable[Any]) -> FakeTensorMode:
    """Return the fake mode that these values live in; the compile's own, or a new one, if none of them is fake."""
    for value in values:
        if isinstance(value, FakeTensor):
            return value.fake_mode
    return detect_fake_mode() or new_mode()


def compiling_in(mode: FakeTensorMode) -> AbstractContextManager[object]:
    """Make `mode` the compile's own for a block, as Dynamo does for its backend."""
    return tracing(TracingContext(mode))


def new_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbolic_shapes.ShapeEnv())


def fresh(value: Any, mode: FakeTensorMode, *, contiguous: bool = False, offset: bool = False) -> Any:
    """Return a fake tensor like `value` that aliases nothing and needs no gradient. Other values pass unchanged.

    A size that a guard has found equal to another takes that one's name, which is how the tensors know it.
    """
    if isinstance(value, torch.SymInt) and value.node._expr != value.node.expr and value.node.expr.is_Symbol:
        return value.node.shape_env.create_symintnode(value.node.expr, hint=value.node.hint)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return value
    with real_tensors(), mode, torch.inference_mode(False), guards_ignored(mode):
        if contiguous:
            return torch.empty(value.shape, dtype=value.dtype, device=value.device)
        if not offset or to_sympy(value.storage_offset()) == 0:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return empty_at(value.shape, value.stride(), value.storage_offset(), value.dtype, value.device)


def empty_at(
    shape: Sequence[Any], strides: Sequence[Any], offset: Any, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Return what `torch.empty_strided` does, with an offset into the storage."""
    whole = torch.empty(offset + span(shape, strides), dtype=dtype, device=device)
    return whole.as_strided(shape, strides, offset).detach()


def span(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Return how many elements of storage lie from a tensor's first to its last. This adds no guard."""
    if 0 in map(to_sympy, shape):
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


@contextmanager
def real_tensors() -> Iterator[None]:
    """Leave every tracing mode, so that ops run for real."""
    with unset_fake_temporarily(), _disable_current_modes():
        yield


def guards_ignored(mode: FakeTensorMode) -> AbstractContextManager[None]:
    return mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()


@contextmanager
def checking_guards(env: Any, check: Callable[[Any, sympy.Basic, sympy.Basic], None]) -> Iterator[None]:
    """Have a `ShapeEnv` call `check(env, expression, value)` before it adds a guard, unless it has a check already."""
    if env is None or "_check_frozen" in vars(env):
        yield
        return

    def check_first(expression: sympy.Basic, value: sympy.Basic) -> None:
        check(env, expression, value)
        type(env)._check_frozen(env, expression, value)

    vars(env)["_check_frozen"] = check_first
    try:
        yield
    finally:
        del vars(env)["_check_frozen"]


def carry_guards(mode: FakeTensorMode, compiled_for: Sequence[sympy.Symbol], used_for: Sequence[sympy.Symbol]) -> bool:
    """Demand of `used_for` all that is known of `compiled_for`, which compiled code may rely on.

    Return False, with nothing demanded, if this call's own sizes do not meet it.
    """
    renaming: Mapping[Any, Any] = {old: new for old, new in zip(compiled_for, used_for, strict=True) if old != new}
    env = mode.shape_env
    if not renaming or env is None:
        return True
    known = set(compiled_for)
    demands = [
        guard.expr.xreplace(renaming)
        for guard in env.guards
        if guard.expr.free_symbols <= known and guard.expr.free_symbols & renaming.keys()
    ]
    if any(demand.xreplace(env.backed_var_to_val) is not sympy.true for demand in demands):
        return False
    for demand in demands:
        env.evaluate_expr(demand)
    return True


@contextmanager
def running_fake(mode: FakeTensorMode) -> Iterator[None]:
    with mode, enable_python_dispatcher(), as_lowered():
        yield


def lazy_module(owner: torch.nn.Module, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Return a `GraphModule` whose Python code is written only when it is first needed."""
    return _LazyGraphModule(owner, graph)


@contextmanager
def as_lowered() -> Iterator[None]:
    """Switch gradients and autocast off: a lowered graph has its backward and its casts spelled out."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Run ops for real, as a lowered graph does, and let other tracers start afresh with no fake mode of ours."""
    with real_tensors(), tracing(None), as_lowered():
        yield
