"""Fitting a replacement's value into the place of a site's."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import effects, layout
from fxgraft.graph.effects import is_wrapped_write
from fxgraft.graph.meta import BACKWARD
from fxgraft.graph.symbols import GuardNeeded, always_equal, guards_forbidden
from fxgraft.graph.traits import aten, is_aten
from fxgraft.graph.values import describe, evaluate, offset_of, sizes, strides, tensors_in, value_of
from fxgraft.lower.tracing import Trace
from fxgraft.ops.prepare import PREPARE
from fxgraft.rewrite.compare import Comparison, Miss
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.terms import Ref, holds, looks_at, seen_through

_BLIND_TO_STRIDES = (aten.mm.default, aten.bmm.default, aten.addmm.default)


def places(index: GraphIndex, start: fx.Node, comparison: Comparison) -> list[Ref]:
    """Return the views and casts of a site's result that a replacement could stand in for.

    First come those that everything outside the site reads it through.
    """
    inside = {theirs.node for _, theirs in comparison.pairs}
    inside |= {step.node for ref in comparison.reads for step in ref.chain() if step.node is not None}
    path = [start]
    while True:
        forward = effects.forward_users(path[-1])
        users = [user for user in forward if user not in inside] or forward
        if len(users) != 1 or seen_through(users[0]) is not path[-1]:
            break
        path.append(users[0])
    others = [start]
    for node in others:
        others.extend(view for view in looks_at(node) if BACKWARD not in view.meta)
    if len(path) == 1 and comparison.any_rounding:
        others = path
    return [index.ref(node) for node in dict.fromkeys(path + others)]


def choose(start: fx.Node, options: Sequence[Ref], wanted: torch.Tensor, value: Any, may_round: bool) -> fx.Node:
    """Return the node to replace with `value`, among those that hold the pattern's result `wanted`.

    With `may_round`, the node may be narrower than `value`. It is never wider, as the lost digits would not come back.
    """
    if not options:
        reason = f"its result is not viewed or cast as the pattern's is, to {describe(wanted)}"
        raise Miss(start, reason, Miss.UNSOUND - 1)
    if isinstance(value, torch.Tensor) and always_equal(value.shape, wanted.shape) and value.device == wanted.device:
        fitting = [ref for ref in options if ref.dtype == value.dtype]
        if not fitting and may_round:
            fitting = [ref for ref in options if holds(value.dtype, ref.value.dtype)][:1]
        # A view further on is of use only if nothing else reads the value before it.
        direct = [ref for ref in fitting if ref.shape == sizes(value.shape) and _is_only_way(fitting[0], ref)]
        if fitting:
            return (direct or fitting)[0].node  # type: ignore[return-value]
    on = f" on {value.device}" if isinstance(value, torch.Tensor) and value.device != wanted.device else ""
    site = next((ref.value for ref in reversed(options) if ref.shape == sizes(wanted.shape)), options[0].value)
    raise Miss(start, f"the replacement gives {describe(value)}{on}, the site has {describe(site)}")


def _is_only_way(first: Ref, last: Ref) -> bool:
    chain = last.chain()
    between = chain[1 : chain.index(first) + 1] if first in chain else None
    return between is not None and all(len(effects.forward_users(ref.node)) == 1 for ref in between)  # type: ignore[arg-type]


def is_shared(replacement: Trace, index: int, taken: Sequence[int]) -> bool:
    """Return whether a replacement's value shares storage with an argument, a constant or a value already taken."""
    root = effects.root(replacement.outputs[index])
    maker: Any = root.args[0] if root.target is operator.getitem else root
    is_kept = root.op != "call_function" or maker.target is PREPARE
    return is_kept or any(effects.root(replacement.outputs[other]) is root for other in taken)


@dataclass(frozen=True)
class Adjustment:
    """An adjustment makes a value the same as the site's to every later op."""

    copy_in_order: tuple[int, ...] | None
    """Copy it, with the dimensions in this order in memory."""

    def run(self, value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        value = value.to(like.dtype)
        if not always_equal(value.shape, like.shape):
            value = value.reshape([_size_from(value, size) for size in like.shape])
        if self.copy_in_order is None:
            return value
        if list(self.copy_in_order) == sorted(self.copy_in_order):
            return value.clone(memory_format=torch.contiguous_format)
        laid_out = torch.empty_permuted(value.shape, self.copy_in_order, dtype=value.dtype, device=value.device)
        return aten.copy.default(laid_out, value)


def _size_from(value: torch.Tensor, size: Any) -> Any:
    """Return a size in terms that tracing can follow: fixed, one of the value's own, or what is left."""
    if not fakes.symbols_in(size):
        return fakes.to_sympy(size)
    return next((own for own in value.shape if fakes.to_sympy(own) == fakes.to_sympy(size)), -1)


def adjustment_for(value: torch.Tensor, node: fx.Node, shared: bool) -> Adjustment | None:
    """Return what `value` needs to take the node's place, or None if it will do as it is."""
    wanted = value_of(node)
    reshaped = not always_equal(value.shape, wanted.shape)
    if reshaped:
        laid_out = layout.is_contiguous(value) and layout.is_contiguous(wanted)
    else:
        same = strides(value) == strides(wanted) or always_equal(value.stride(), wanted.stride())
        laid_out = same or all(user.target in _BLIND_TO_STRIDES for user in node.users)
    laid_out = laid_out or _is_read_where_it_lies(value, node)
    # What the caller gets, or an op that writes, must be as much its own as the site's result was.
    users = [user for alias in effects.aliases(node) for user in alias.users]
    escapes = shared and any(user.op == "output" or is_wrapped_write(user) or effects.written(user) for user in users)
    moved = offset_of(value) != 0 and any("as_strided" in str(user.target) for user in users)
    if escapes or moved or not laid_out:
        return Adjustment(_order(wanted))
    return Adjustment(None) if reshaped or value.dtype != wanted.dtype else None


def _is_read_where_it_lies(value: torch.Tensor, node: fx.Node) -> bool:
    """Return whether a value with gaps, such as a part of a split, can take the node's place with no copy.

    Each view of the node must be possible, and each reader must be one of torch's ops that gives the strides that it
    gave. A custom op may count on the strides that it was traced with, and so may the caller.
    """
    if always_equal([fakes.span(value.shape, value.stride())], [value.numel()]):
        return False
    try:
        with fakes.running_fake(mode := fakes.mode_of([value])), guards_forbidden(mode):
            known = {node: value.view(value_of(node).shape).to(value_of(node).dtype)}
            for user in sorted({user for alias in effects.aliases(node) for user in alias.users}):
                if not _ignores_strides(user):
                    return False
                result = evaluate(
                    user, {source: known.get(source, value_of(source)) for source in user.all_input_nodes}
                )
                if effects.viewed(user) in known:
                    known[user] = result
                elif list(map(strides, tensors_in(result))) != list(map(strides, tensors_in(value_of(user)))):
                    return False
    except (RuntimeError, ValueError, GuardNeeded):  # A view that these strides do not allow.
        return False
    return True


def _ignores_strides(node: fx.Node) -> bool:
    looks = any(word in str(node.target) for word in ("stride", "offset"))
    return node.target is operator.getitem or (is_aten(node.target) and not looks and not effects.has_effect(node))


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the dimensions from the outermost in memory to the innermost. Those of size 1 stay where they are."""
    real = [dim for dim, step in enumerate(strides(tensor)) if step != 0]
    steps = [fakes.hint(step) for step in tensor.stride()]
    ordered = iter(sorted(real, key=lambda dim: -float("inf") if steps[dim] is None else -steps[dim]))
    return tuple(next(ordered) if dim in real else dim for dim in range(tensor.dim()))
