"""Capturing a step of a loop, such as generation, for all the sizes that later steps and requests will have.

Dynamo learns that a size varies by compiling for two of its values, and compiles a size of 1 apart. Here the sizes of
token ids, masks and state are dynamic from the first capture on, and the trace fixes those that are tied to a weight.
The batch, and the length of a cache, may also be 1 in the same graph.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fxgraft._torch import fakes, tracing
from fxgraft.capture import sources
from fxgraft.capture.call_parts import CallPart, call_parts
from fxgraft.capture.module_calls import module_of
from fxgraft.graph import op_name
from fxgraft.graph.values import value_of

_HOOKS = ("create_symbol", "_maybe_evaluate_static", "evaluate_sym_node")
_BATCH = "batch"
_MANY = sympy.Integer(7919)
_GUARD_OR = frozenset({"_guard_or", "guard_or_false", "guard_or_true"})
_SPECIAL_AT_ONE = {
    f"aten::{name}" for name in ("squeeze", "squeeze_copy", "contiguous", "reshape", "reshape_as", "flatten", "ravel")
}
_GAVE_UP = "fxgraft_fixed_sizes"
"""A note on Dynamo's speculation log, which outlives a restart of the capture."""


class SizeOneDiffers(Exception):
    """The program means something else at a size of 1 than at the others."""


class VaryingSizes:
    """Hooks into one capture's `ShapeEnv`. With no integer tensor or state among the arguments, it does nothing."""

    def __init__(self, tx: Any, values: sources.Evaluator, with_ones: bool) -> None:
        self._env, self._graph, self._values = tx.output.shape_env, tx.output.graph, values
        self._with_ones = with_ones
        self._symbols: dict[Hashable, sympy.Expr] = {}
        self._open: set[sympy.Expr] = set()
        """The symbols that may be 1."""
        self._known: dict[Hashable, Any] = {}
        parts = list(call_parts(tx.f_locals))
        tensors = [part for part in parts if type(part.value) is torch.Tensor and part.value.layout == torch.strided]
        leading = [part.value for part in tensors if part.is_nested or _holds_indices(part.value)]
        self.is_on = bool(leading) and not _has_broken(tx.speculation_log)
        if not self.is_on:
            return
        counters = [
            part for part in parts if part.is_attribute and type(part.value) is int and part.value > 1 - with_ones
        ]
        self._sizes = {size for tensor in leading for size in tensor.shape} | {part.value for part in counters}
        self._batch = next((tensor.shape[0] for tensor in leading if tensor.dim() > 1), None)
        self._tensors = {id(part.value): part for part in reversed(tensors)}
        hooks: tuple[Any, ...] = self._create_symbol, self._evaluate_static, self._evaluate_node
        for name, hook in zip(_HOOKS, hooks, strict=True):
            setattr(self._env, name, functools.wraps(getattr(self._env, name))(functools.partial(hook)))
        self._counters = {part.name for part in _not_settings(counters, tx.f_locals["model"])}
        named = [torch.compiler.config.dynamic_sources, *sorted(map(_pattern, self._counters))]
        self._while_tracing = contextlib.ExitStack()
        self._while_tracing.enter_context(torch.compiler.config.patch(dynamic_sources=",".join(dict.fromkeys(named))))  # type: ignore[attr-defined]
        self._while_tracing.enter_context(tracing.failures_unlogged())
        self._while_tracing.enter_context(self.compiling())
        tx.output.add_cleanup_hook(self._while_tracing.close)

    def close(self) -> None:
        for name in _HOOKS:
            vars(self._env).pop(name, None)
        vars(self).clear()

    def compiling(self) -> AbstractContextManager[None]:
        """For a block, have torch take the paths that suit any size, where it has shorter ones for a size of 1."""
        config: Any = shapes_config
        return config.patch(backed_size_oblivious=True) if self.is_on and self._with_ones else nullcontext()

    def require_right_at_one(self) -> None:
        """Raise `SizeOneDiffers` for a call whose path for any size is not what eager does at 1.

        That is a `squeeze` of such a size, and a `reshape` that need not copy then, where either tensor is written.
        """
        calls = [node for node in self._graph.nodes if node.op.startswith("call_")] if self._open else []
        for node in {id(value_of(node)): node for node in calls}.values():  # A copied layer shares its values.
            if (name := op_name(node).partition(".")[0].removesuffix("_")) not in _SPECIAL_AT_ONE:
                continue
            given, made = value_of(node.all_input_nodes[0]), value_of(node)
            is_written = fakes.was_written(given) or fakes.was_written(made)
            if not (is_written or "squeeze" in name) or self._open.isdisjoint(fakes.symbols_in(given)):
                continue
            with fakes.real_tensors():
                values = {source: self._meta_at_one(value_of(source)) for source in node.all_input_nodes}
                function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
                result = function(*fx.map_arg(node.args, values.get), **fx.map_arg(node.kwargs, values.get))
            is_view = fakes.storage_of(result) == fakes.storage_of(values[node.all_input_nodes[0]])
            if result.dim() != made.dim() or is_view != (fakes.storage_of(given) == fakes.storage_of(made)):
                raise SizeOneDiffers(f"{name} does something else at a size of 1")

    def _meta_at_one(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(self._meta_at_one(value.shape), self._meta_at_one(value.stride()), device="meta")
        if isinstance(value, tuple):
            return tuple(map(self._meta_at_one, value))
        return int(self._at(sympy.sympify(fakes.to_sympy(value)), sympy.S.One))

    def _create_symbol(
        self,
        value: Any,
        source: Any,
        dynamic_dim: Any = DimDynamic.DUCK,
        constraint_dim: Any = None,
        **options: Any,
    ) -> sympy.Expr:
        create = functools.partial(type(self._env).create_symbol, self._env, value, source)
        if type(source) is not TensorPropertySource:
            if source.name not in self._counters:
                return create(dynamic_dim, constraint_dim, **options)
            role: Hashable = _pattern(source.name), value
            if role not in self._symbols or not self._env.replace(self._symbols[role]).is_Symbol:  # Dynamo needs one.
                self._add_symbol(role, create, is_open=self._with_ones)
            return self._env.replace(self._symbols[role])
        if getattr(source.base, "member", None) == "_base" and sources.is_argument(source):
            return create(DimDynamic.STATIC)  # So it gets no guard, and a tensor that is no view passes too.
        is_users = dynamic_dim is DimDynamic.UNBACKED or not getattr(constraint_dim, "warn_only", True)
        if is_users or (role := self._role(source, value)) is None:
            return create(dynamic_dim, constraint_dim, **options | {"do_not_specialize_zero_one": False})
        if role not in self._symbols:
            is_open = self._with_ones and source.prop is TensorProperty.SIZE and self._may_be_one(source)
            self._add_symbol(role, create, is_open)
        return self._env.replace(self._symbols[role])

    def _add_symbol(self, role: Hashable, create: Callable[..., sympy.Expr], is_open: bool) -> None:
        symbol = self._symbols[role] = create(DimDynamic.DYNAMIC, do_not_specialize_zero_one=is_open)
        if is_open:
            self._open.add(symbol)
            self._env.var_to_range[symbol] = ValueRanges(1, int_oo)

    def _part(self, source: Any) -> CallPart | None:
        with contextlib.suppress(Exception):
            return self._tensors.get(id(self._values.value(source.base)))
        return None

    def _role(self, source: Any, value: Any) -> Hashable:
        """Return what the sizes that share a symbol have in common, or None for one that is left to Dynamo."""
        if not value or not sources.is_argument(source):
            return None
        if (part := self._part(source)) is None or source.idx in getattr(part.value, "_dynamo_static_indices", ()):
            return None
        if source.prop is not TensorProperty.SIZE:
            is_varying = part.is_nested and value > 1
        elif self._is_batch(part, source.idx):
            return _BATCH
        else:
            is_varying = self._may_be_one(source) or (value > 1 and value in self._sizes)
        return (_pattern(part.name), source.prop, source.idx, value) if is_varying else None

    def _is_batch(self, part: CallPart, axis: int) -> bool:
        return axis == 0 and part.value.dim() > 1 and part.value.shape[0] == self._batch

    def _may_be_one(self, source: Any) -> bool:
        """Return whether an axis is the batch, or that along which the state in an object grows."""
        part: Any = self._part(source)
        is_state = part.is_attribute and part.value.is_floating_point() and part.value.dim() > 2
        return self._is_batch(part, source.idx) or (is_state and source.idx == part.value.dim() - 2)

    def _evaluate_static(self, expr: Any, **options: Any) -> Any:
        """Answer torch's `guard_or_false` with a guard, as usual, unless the answer depends on a size being 1.

        Left with no answer, torch would take the size of a slice, for one, to depend on data.
        """
        askers = sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name
        if _GUARD_OR.isdisjoint(askers):
            return type(self._env)._maybe_evaluate_static(self._env, expr, **options)
        if (answer := self._at(expr, sympy.S.One)).free_symbols or answer != self._at(expr, _MANY):
            return None
        return self._env.evaluate_expr(expr)

    def _evaluate_node(self, node: Any, *args: Any, **options: Any) -> Any:
        """Tell torch's C++, which asks it of each size to see whether a tensor is contiguous, that a size is not 1."""
        expr = node.expr
        is_about_one = type(expr) in (sympy.Eq, sympy.Ne) and 1 in expr.args and not self._open.isdisjoint(expr.args)
        if is_about_one and str(sys._getframe(2).f_locals.get("file")).endswith("SymInt.h"):
            return self._at(expr, _MANY)
        return type(self._env).evaluate_sym_node(self._env, node, *args, **options)

    def _at(self, expr: sympy.Basic, size: sympy.Integer) -> Any:
        """Return the value in this call, but with `size` for each symbol that may be 1."""
        if (value := self._known.get((expr, size))) is None:
            value = expr.xreplace(dict.fromkeys(self._open, size)).xreplace(self._env.backed_var_to_val)
            if all(symbol.is_integer and symbol in self._env.backed_var_to_val for symbol in expr.free_symbols):
                self._known[expr, size] = value
        return value


def _holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.bool) and tensor.dim() > 0


def _pattern(name: str) -> str:
    """Return a regular expression for the name, and for those of the same value in the other layers."""
    return re.sub(r"\\\[\d+\\\](?=\\\.|$)", r"\\[\\d+\\]", re.escape(name)) + "$"


def _not_settings(counters: Sequence[CallPart], model: Any) -> Iterator[CallPart]:
    """Yield the integers that the model or its config does not hold under the same name, as it does a window's size."""
    owner = module_of(model)
    modules = list(owner.modules()) if counters and owner is not None else []
    holders = {id(held): held for module in modules for held in (module, *vars(module).values())}.values()
    tables = [vars(holder) for holder in holders if hasattr(holder, "__dict__")]
    for part in counters:
        name = part.name.rpartition(".")[2]
        if not any(type(table.get(name)) is int and table[name] == part.value for table in tables):
            yield part


def _has_broken(log: Any) -> bool:
    """Return whether an attempt with varying sizes met a graph break. It may be their doing, so that is forgotten."""
    if not hasattr(log, _GAVE_UP) and any(entry._failed for entry in log.entries):
        setattr(log, _GAVE_UP, True)
        del log.entries[log.index :]
    return hasattr(log, _GAVE_UP)
