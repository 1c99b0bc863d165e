"""Removing calls that do nothing. The graph may have writes, but each must be declared by its op's schema."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fxgraft.graph import edit, effects, traits
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.traits import OFTEN_IDLE_VIEWS, aten
from fxgraft.graph.values import offset_of, shape_of, sizes, strides, value_of

_CAST = aten._to_copy.default
_COPIES = frozenset({aten.clone.default, _CAST})
_SCALINGS = frozenset({aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar})
_CANDIDATES = _COPIES | _SCALINGS | OFTEN_IDLE_VIEWS | {aten.cat.default, operator.getitem}


def drop_metadata_assertions(graph: fx.Graph) -> None:
    """Remove the checks of dtype and device that `torch.export` puts before each cast. Tracing has made them."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def drop_copies_back(graph: fx.Graph) -> None:
    """Remove the idle copy that an in-place collective lowers to, so that it has one form with its functional twin."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        result: Any = copy.args[1]
        if traits.is_collective(getattr(result, "target", None)) and len(result.users) == 1 and _alike(copy, result):
            copy.replace_all_uses_with(result)
            graph.erase_node(copy)


def drop_dead(graph: fx.Graph) -> None:
    drop_metadata_assertions(graph)
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output") and not effects.has_effect(node):
            graph.erase_node(node)


def drop_idle(graph: fx.Graph) -> None:
    """Remove dead code, and the copies, casts and views that no caller could tell from their source."""
    drop_dead(graph)
    candidates = [node for node in graph.nodes if node.target in _CANDIDATES and not is_outside(node)]
    if not candidates:
        return
    written, returned = effects.written_roots(graph), effects.returned_roots(graph)
    for node in candidates:
        if node.target is operator.getitem:
            _drop_missing_item(node)
        elif (source := _same_values(node, written)) is not None and _may_share(node, source, written, returned):
            if node in returned:
                returned.add(effects.root(source))
            node.replace_all_uses_with(source)
    drop_dead(graph)


def _drop_missing_item(node: fx.Node) -> None:
    """Replace an item by None where a backward op gives None, for a gradient that was not asked for."""
    values, index = value_of(node.args[0]), node.args[1]
    is_aten = traits.is_aten(node.all_input_nodes[0].target)
    if is_aten and isinstance(values, (tuple, list)) and isinstance(index, int) and values[index] is None:
        node.replace_all_uses_with(None)  # type: ignore[arg-type]


def _same_values(node: fx.Node, written: set[fx.Node]) -> fx.Node | None:
    """Return an earlier node that has this one's values, dtype and layout."""
    source: Any = node.args[0]
    if node.target is aten.cat.default:
        source = _only_part(node)
    elif node.target in _SCALINGS and (isinstance(node.args[1], fx.Node) or node.args[1] != 1):
        return None
    elif node.target is _CAST and source.target is _CAST and _is_widening(source) and source not in written:
        source = source.args[0] if _alike(node, source.args[0]) else source
    return source if _alike(node, source) else None


def _only_part(cat: fx.Node) -> fx.Node | None:
    """Drop the empty parts of a concatenation, and return the part that is left if there is just one."""
    value: Any = value_of(cat)
    parts: Any = cat.args[0]
    if value is None:
        return None
    full = [part for part in parts if 0 not in shape_of(part)]
    if full and len(full) < len(parts) and all(value_of(part).dtype == value.dtype for part in parts):
        with cat.graph.inserting_before(cat):
            trial = edit.call(cat, cat.target, full, *cat.args[1:], **cat.kwargs)  # type: ignore[arg-type]
        if _alike(trial, cat):
            cat.update_arg(0, full)
    return full[0] if len(full) == 1 else None


def _is_widening(cast: fx.Node) -> bool:
    before, after = value_of(cast.args[0]), value_of(cast)
    if before is None or after is None:
        return False
    return before.is_floating_point() and after.is_floating_point() and after.itemsize > before.itemsize


def _alike(node: fx.Node, source: Any) -> bool:
    a, b = value_of(node), value_of(source)
    return (
        isinstance(a, torch.Tensor)
        and isinstance(b, torch.Tensor)
        and a.layout == b.layout == torch.strided
        and (a.dtype, a.device, a.is_conj(), a.is_neg()) == (b.dtype, b.device, b.is_conj(), b.is_neg())
        and (sizes(a.shape), strides(a)) == (sizes(b.shape), strides(b))
        and offset_of(a) == offset_of(b)
        and not node.kwargs.get("pin_memory")
    )


def _may_share(node: fx.Node, source: fx.Node, written: set[fx.Node], returned: set[fx.Node]) -> bool:
    if node.target in OFTEN_IDLE_VIEWS:
        return all(user.op != "output" for user in node.users)
    root = effects.root(source)
    if node in written or root in written or any("as_strided" in str(user.target) for user in node.users):
        return False
    return node not in returned or (root is source and root.op == "call_function" and root not in returned)
