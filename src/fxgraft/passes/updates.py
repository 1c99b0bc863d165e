"""Chains of functional updates that can run in the storage they start from."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, wrappers
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import arguments, effects, layout, traits
from fxgraft.graph.effects import is_wrapped_write
from fxgraft.graph.meta import ORIGIN
from fxgraft.graph.traits import SCATTERED_VIEW, SIZE_QUERIES, aten
from fxgraft.graph.values import nodes_in, shape_of, sizes, strides, value_of


@dataclass(frozen=True)
class Update:
    """In an update, `writer` makes `result`, a changed copy of `base`."""

    writer: fx.Node
    base: fx.Node
    result: fx.Node | None
    """None if nothing reads it."""
    path: tuple[int, ...] | None = None
    """For a wrapped custom op, where in its result the new value is."""
    done: bool = False
    """Whether it is a scatter of a view that the updates before it have changed in place already."""


def update_behind(node: fx.Node) -> Update | None:
    """Return the update whose result is `node`."""
    writer, path = node, ()
    while writer.target is operator.getitem:
        writer, path = writer.args[0], (writer.args[1], *path)  # type: ignore[assignment]
    if is_wrapped_write(writer):
        base = wrappers.bases(writer).get(path)
        return None if base is None else Update(writer, base, node, path)
    if path or not isinstance(node.target, OpOverload) or not node.args or not isinstance(node.args[0], fx.Node):
        return None
    if node.target not in SCATTERED_VIEW and traits.in_place_variant(node.target) is None:
        return None
    old, new = value_of(node.args[0]), value_of(node)
    fits = isinstance(old, torch.Tensor) and (old.dtype, old.device) == (new.dtype, new.device)
    return Update(node, node.args[0], node) if fits and sizes(old.shape) == sizes(new.shape) else None


def chain_to(value: fx.Node, origin: fx.Node) -> list[Update] | None:
    """Return the updates, in order, that lead to `value` from the storage of `origin`; None if it is not made so."""
    chain: list[Update] = []
    while effects.root(value) is not effects.root(origin):
        base = layout.base_of(value)
        if base is not None and layout.numel(shape_of(value)) == layout.numel(shape_of(base)):
            value = base
            continue
        update = update_behind(value)
        if update is None:
            return None
        chain[:0] = with_scattered_updates(update)
        value = update.base
    return chain


def with_scattered_updates(update: Update) -> list[Update]:
    """Return the update; for a scatter, after those that made its source from the very view that it fills."""
    if update.writer.target not in SCATTERED_VIEW:
        return [update]
    source: Any = update.writer.args[1]
    inner = chain_to(source, update.base)
    if inner and place(source, inner) == _place_of_view(update.writer, place(update.base, [])):
        return [*inner, Update(update.writer, update.base, update.result, done=True)]
    return [update]


def place(node: fx.Node, chain: list[Update]) -> Any:
    """Return which elements of which storage `node` would be, if `chain` ran in place."""
    bases = {update.result: update.base for update in chain}
    views = []
    while (base := bases.get(node) or _viewed_tensor(node)) is not None:
        if node not in bases:
            views.append(node)
        node = base
    found: Any = node, layout.whole(shape_of(node))
    for view in reversed(views):
        if layout.base_of(view) is None:
            given = arguments(view) if isinstance(view.target, OpOverload) else {"": view}
            found = _opaque_view(found, view.target, given, view)
        else:
            found = found[0], layout.follow(found[1], view)
    return found


def _viewed_tensor(node: fx.Node) -> fx.Node | None:
    base = layout.base_of(node) or effects.viewed(node)
    return base if base is None or isinstance(value_of(base), torch.Tensor) else effects.viewed(base)


def _place_of_view(scatter: fx.Node, base: Any) -> Any:
    source: Any = scatter.args[1]
    if scatter.target not in (aten.slice_scatter.default, aten.select_scatter.default):
        return _opaque_view(base, SCATTERED_VIEW[scatter.target], arguments(scatter), source)
    return base[0], layout.window(base[1], shape_of(scatter), shape_of(source), *layout.bounds(scatter))


def _opaque_view(base: Any, op: Any, given: dict[str, Any], view: fx.Node) -> Any:
    options = fx.node.map_arg([arg for name, arg in given.items() if name not in ("self", "src")], _plain)
    return (base, op, repr(options)), layout.whole(shape_of(view))


def _plain(node: fx.Node) -> Any:
    return fakes.to_sympy(value_of(node)) if isinstance(value_of(node), (int, *fakes.SYMBOLIC)) else node.name


def is_safe(
    chain: list[Update], root: fx.Node, ignored: Collection[fx.Node], may_be_output: Collection[fx.Node] | None
) -> bool:
    """Return whether every reader would see the same values if `chain` ran in the storage of `root`.

    `ignored` nodes do not count as readers. If the storage is the caller's, the graph may return only `may_be_output`.
    """
    if not all(map(_keeps_layout, chain)):
        return False
    writers = sorted(update.writer for update in chain if not update.done)
    by_writer = {update.writer: update for update in chain}
    for value, made_at in [(root, None), *((update.result, update.writer) for update in chain if update.result)]:
        overwriter = next((writer for writer in writers if made_at is None or writer > made_at), None)
        for alias in effects.aliases(value):
            for reader in alias.users:
                is_view = effects.viewed(reader) is alias and effects.is_view(reader)
                if is_view or reader in ignored or reader.target in SIZE_QUERIES:
                    continue
                if reader.op == "output" and may_be_output is not None:
                    if alias not in may_be_output:
                        return False
                elif reader in by_writer and by_writer[reader].done:
                    continue
                elif (overwriter is not None and reader > overwriter) or (
                    reader is overwriter and not _may_overlap(by_writer[reader], alias)
                ):
                    return False
    return True


def _may_overlap(update: Update, operand: fx.Node) -> bool:
    """Return whether the writer may read `operand`, which shares storage with what it writes."""
    if update.path is not None and ORIGIN not in update.writer.meta:
        return True  # The program passed it so.
    uses = nodes_in((update.writer.args, update.writer.kwargs))
    elementwise = update.path is None and torch.Tag.pointwise in update.writer.target.tags  # type: ignore[union-attr]
    return operand is update.base and (elementwise or uses.count(operand) == 1)


def _keeps_layout(update: Update) -> bool:
    """Return whether the base can be written, and can be viewed in every way that the result is."""
    base = value_of(update.base)
    if base.layout != torch.strided or layout.is_expanded(base):
        return False
    if update.result is None or strides(value_of(update.result)) == strides(base):
        return True
    return not any(_needs_strides(user) for alias in effects.aliases(update.result) for user in alias.users)


def _needs_strides(node: fx.Node) -> bool:
    if is_wrapped_write(node):
        return bool(wrappers.views(node, "stride"))
    views = (*traits.STRICT_RESHAPES, aten.as_strided.default, aten.view.dtype)
    return node.target is aten.as_strided_scatter.default or (node.target in views and _is_read(node))


def _is_read(view: fx.Node) -> bool:
    return any(user.target not in SCATTERED_VIEW or user.args[1] is not view for user in view.users)
