"""Putting writes back in place, after the last pass.

In a functional graph a write is a changed copy, and a write to an input is copied back at the graph's end. Left so,
a KV cache would be copied twice a call by any compiler but Inductor, and by Inductor too once a cut lies between the
two. From here on the order of the nodes matters, and not only their edges.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from fxgraft._torch import fakes, operators, wrappers
from fxgraft.graph import View, arguments, edit, effects, output, traits
from fxgraft.graph.meta import ORIGIN
from fxgraft.graph.queries import item_at
from fxgraft.graph.traits import SCATTERED_VIEW, aten
from fxgraft.graph.values import shape_of, value_of
from fxgraft.lower.written_views import count_from_bases
from fxgraft.passes import updates
from fxgraft.passes.updates import Update


def put_writes_in_place(graph: fx.Graph, rebuilt_outputs: Collection[int], copied: Callable[[str], None]) -> None:
    """Turn functional writes into mutations. The caller ignores the values of the outputs at `rebuilt_outputs`.

    `copied` gets a rule's name for each value that is copied because its replacement mutates it.
    """
    count_from_bases(graph)
    unwrap_calls_without_writes(graph)
    outputs: Any = graph.output_node().args[0]
    kept = {node for position, node in enumerate(outputs) if position not in rebuilt_outputs}
    ignorable = {node for node in outputs if node not in kept}
    granted: set[tuple[fx.Node, Any]] = set()
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        _write_input(copy, ignorable, granted)
    for node in list(graph.nodes):
        if effects.is_wrapped_write(node):
            _unwrap_write(node, granted, copied)
        elif wrappers.wrapped_op(node) is not None and effects.is_ordered(node):
            _unwrap_effect(node)
    graph.eliminate_dead_code(lambda node: effects.has_effect(node) or node.is_impure())


def unwrap_calls_without_writes(graph: fx.Graph) -> None:
    """Call an op directly where all its written arguments are left out. Inductor fails on such a call's wrapper."""
    for node in list(filter(effects.wraps_write, graph.nodes)):
        if not wrappers.bases(node) and not wrappers.makes_its_outputs(node):
            wrappers.unwrap_traced_arguments(node)
            _call_directly(node)


def _write_input(copy: fx.Node, ignorable: set[fx.Node], granted: set[tuple[fx.Node, Any]]) -> None:
    args: Any = copy.args
    target, value = args[:2]
    copy.replace_all_uses_with(target)
    if copy in ignorable:
        ignorable.add(target)
    if target.op != "placeholder" or not isinstance(value, fx.Node):
        return
    chain = updates.chain_to(value, target)
    if not chain or shape_of(value) != shape_of(target):
        return
    if updates.place(value, chain) == updates.place(target, []) and updates.is_safe(chain, target, [copy], ignorable):
        copy.graph.erase_node(copy)
        _run_in_place(chain, granted)


def _run_in_place(chain: list[Update], granted: set[tuple[fx.Node, Any]]) -> None:
    """Replace each result by its base. A wrapped op is only noted in `granted`: it may be in several chains."""
    bases: dict[fx.Node | None, fx.Node] = {}
    for update in chain:
        writer, base = update.writer, bases.get(update.base, update.base)
        bases[update.result] = base
        if update.result is not None:
            update.result.replace_all_uses_with(base)
        if update.path is not None:
            granted.add((writer, update.path))
        elif writer.target not in SCATTERED_VIEW:
            writer.target, writer.meta["val"] = traits.in_place_variant(writer.target), value_of(base)  # type: ignore[assignment]
        else:
            if not update.done:
                with writer.graph.inserting_before(writer):
                    view = edit.call(writer, SCATTERED_VIEW[writer.target], base, *writer.args[2:], **writer.kwargs)
                    write = writer.graph.call_function(aten.copy_.default, (view, writer.args[1]))
                write.meta = writer.meta | {"val": value_of(view)}
            writer.graph.erase_node(writer)


def _unwrap_write(node: fx.Node, granted: set[tuple[fx.Node, Any]], copied: Callable[[str], None]) -> None:
    graph = node.graph
    for path in wrappers.bases(node):
        base, result = wrappers.bases(node)[path], item_at(node, path)
        if (node, path) in granted or _write_intermediate(Update(node, base, result, path), granted):
            continue
        if ORIGIN in node.meta:
            copied(node.meta[ORIGIN].rule)
        with graph.inserting_before(node):
            # `copy` keeps the strides and the offset, which the views of the result may rely on.
            by_strides = any(user.target is aten.as_strided.default for user in (result.users if result else ()))
            by_strides |= any(isinstance(leaf, View) for leaf in fakes.tree_leaves(arguments(node)))
            op, args = (aten.copy.default, (base, base)) if by_strides else (aten.clone.default, (base,))
            copy = edit.call(node, op, *args)
        wrappers.set_base(node, path, copy)
        if result is not None:
            result.replace_all_uses_with(copy)
    _call_directly(node)


def _call_directly(node: fx.Node) -> None:
    graph, op = node.graph, wrappers.wrapped_op(node)
    with graph.inserting_before(node):
        given = {name: _with_views(node, arg) for name, arg in arguments(node).items()}
        _finish(node, graph.call_function(op, *operators.unbind(op, given)), 0)


def _write_intermediate(update: Update, granted: set[tuple[fx.Node, Any]]) -> bool:
    """Write an intermediate value in place if nothing needs it afterwards; a view of one with its scatter."""
    root = effects.root(update.base)
    if root.op != "call_function":
        return False
    views = effects.aliases(update.result) if update.result else ()
    scatters = [user for view in views for user in view.users if user.target in SCATTERED_VIEW]
    chains = [updates.with_scattered_updates(scatter) for scatter in map(updates.update_behind, scatters) if scatter]
    for chain in [*(chain for chain in chains if chain[0] == update and chain[-1].done), [update]]:
        if updates.is_safe(chain, root, (), None):
            _run_in_place(chain, granted)
            return True
    return False


def _with_views(node: fx.Node, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_with_views(node, item) for item in argument]
    return edit.call(node, argument.op, argument.base, *argument.args) if isinstance(argument, View) else argument


def _unwrap_effect(node: fx.Node) -> None:
    if (token := output(node, 0)) is not None:
        token.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
    with node.graph.inserting_before(node):
        _finish(node, node.graph.call_function(wrappers.wrapped_op(node), *wrappers.inner_call(node)), 1)


def _finish(wrapper: fx.Node, call: fx.Node, first: int) -> None:
    """Have `call` give the op's own results, which the wrapper has from position `first` on, and erase the wrapper."""
    count = len(operators.schema_of(call.target).returns) if isinstance(call.target, operators.OpOverload) else 0
    values = tuple(value_of(wrapper)[first : first + count])
    call.meta = wrapper.meta | {"val": values[0] if count == 1 else values or None}
    if bindings := wrapper.meta.get("unbacked_bindings"):
        call.meta["unbacked_bindings"] = {symbol: path[1:] if count == 1 else path for symbol, path in bindings.items()}
    for item in list(wrapper.users):
        index: Any = item.args[1]
        if count == 1 and index == first:
            item.replace_all_uses_with(call)
        elif first <= index < first + count:
            item.args = (call, index - first)
    items = [user for item in wrapper.users for user in (item, *item.users) if user.target is operator.getitem]
    for item in items:
        if not count and item.args == (wrapper, first):  # The None that an op with no result returns.
            item.replace_all_uses_with(None)  # type: ignore[arg-type]
    edit.erase_unused([wrapper, *items])
