"""Letting attention read shared key and value heads where they lie.

Models repeat those heads for kernels that cannot share them, which copies a whole KV cache at every step.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import fx

from fxgraft.graph import arguments, edit, layout
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.traits import aten
from fxgraft.graph.values import shape_of, strides, value_of


def share_heads(graph: fx.Graph) -> None:
    """Share heads in a functional inference graph on a CPU. On a GPU, with a mask, they get the slowest kernel."""
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        given = arguments(node)
        query, repeated = value_of(given["query"]), [given["key"], given["value"]]
        if is_outside(node) or not query.is_cpu or given["dropout_p"] or query.dim() != 4:
            continue
        key, value = map(_before_repeating, repeated)
        if key and value and _heads(key) == _heads(value) and _heads(given["query"]) == _heads(repeated[0]):
            changed = given | {"key": key, "value": value, "enable_gqa": True}
            node.args, node.kwargs = tuple(changed.pop(name) for name in ("query", "key", "value")), changed
            edit.erase_unused([source for last in repeated for source in _made_from(last)])


def _heads(node: fx.Node) -> Any:
    return shape_of(node)[1]


def _made_from(node: fx.Node) -> list[fx.Node]:
    """Return the node, and each that it is a view or a copy of."""
    chain = [node]
    while source := chain[-1].args[0] if chain[-1].target is aten.clone.default else layout.base_of(chain[-1]):
        chain.append(source)  # type: ignore[arg-type]
    return chain


def _before_repeating(node: fx.Node) -> fx.Node | None:
    chain, shape = _made_from(node), shape_of(node)
    for count, source in enumerate(chain):
        own = shape_of(source)
        if len(own) == len(shape) == 4 and own[1] != shape[1] and (own[0], *own[2:]) == (shape[0], *shape[2:]):
            if not all(isinstance(dims[1], int) for dims in (own, shape)) or not own[1] or shape[1] % own[1]:
                return None
            views = [view for view in reversed(chain[:count]) if view.target is not aten.clone.default]
            single, spread = (*own[:2], 1, *own[2:]), (*own[:2], shape[1] // own[1], *own[2:])
            repeats = layout.broadcast(layout.whole(own), single, spread)
            is_repeat = functools.reduce(layout.follow, views, layout.whole(own)) == repeats
            return source if is_repeat and strides(value_of(source))[-1] == 1 else None
    return None
