"""Making the views that a custom op writes independent of where their base begins in its storage.

Torch describes such a view by its offset in the storage. No guard holds an input to one offset, as when each layer gets
its part of one KV cache, and a write that is put in place moves to another storage.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import fakes, operators, wrappers
from fxgraft.graph import arguments, edit, effects, traits
from fxgraft.graph.effects import is_wrapped_write
from fxgraft.graph.meta import FROM_BASE
from fxgraft.graph.sizes import Sizes
from fxgraft.graph.source import where
from fxgraft.graph.subgraphs import graph_modules_in
from fxgraft.graph.traits import aten
from fxgraft.graph.values import offset_of, tensors_in, value_of

_OFFSET = aten.sym_storage_offset.default


def write_data_dependent_slices_as_copies(captured: fx.GraphModule) -> None:
    """Have a custom op write a copy of a slice whose bounds depend on data, and copy that back.

    Torch would branch on those bounds to describe the slice. A view of another rank, as by `select`, is no trouble.
    """
    for module in graph_modules_in(captured):
        for node in module.graph.nodes:
            overloads = filter(traits.is_custom, operators.overloads_of(node.target))
            if writing := [overload for overload in overloads if operators.written_arguments(overload)]:
                node.target = _through_copies(node.target, writing)
                module.recompile()


def _through_copies(op: Callable[..., Any], overloads: Sequence[operators.OpOverload]) -> Callable[..., Any]:
    def through_copies(*args: Any, **kwargs: Any) -> Any:
        bases = [id(wrappers.base_of(tensor)) for tensor in tensors_in((args, kwargs))]
        views = {
            id(view): view
            for overload in overloads
            for view in _written_tensors(overload, args, kwargs)
            if _is_data_dependent_slice(view) and bases.count(id(wrappers.base_of(view))) == 1  # An overlap must stay.
        }
        copies = {key: view.clone() for key, view in views.items()}
        args, kwargs = fakes.tree_map(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        result = op(*args, **kwargs)
        for key, view in views.items():
            view.copy_(copies[key])
        return result

    return through_copies


def _written_tensors(overload: operators.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    given = operators.bind(overload, args, kwargs) or {}
    written = [given.get(argument.name) for argument in operators.written_arguments(overload)]
    if any(item is None for value in written if isinstance(value, (list, tuple)) for item in value):
        raise NotImplementedError(f"Torch cannot trace {overload} with None in a list that it writes: leave it out")
    return tensors_in(written)


def _is_data_dependent_slice(view: Tensor) -> bool:
    base = wrappers.base_of(view)
    return base is not view and base.ndim == view.ndim and fakes.depends_on_data(view)


def correct_slices(graph: fx.Graph) -> None:
    """Count each written slice's bounds from its base. Torch counts them from the start of the storage."""
    sizes = Sizes(graph)
    _pin_data_dependent_offsets(graph, sizes)
    for node in filter(is_wrapped_write, graph.nodes):
        for prefix, base in wrappers.views(node, "slice_dim").items():
            value, dim = value_of(base), node.kwargs[f"{prefix}slice_dim"]
            before = value.storage_offset() // value.stride(dim) if wrappers.counts_slices_from_storage() else 0
            for name in f"{prefix}slice_start", f"{prefix}slice_end":
                node.update_kwarg(name, _difference(node, node.kwargs[name], before, sizes))


def count_from_bases(graph: fx.Graph) -> None:
    """Have each written view that is given by strides ask its base for its offset at run time."""
    sizes = Sizes(graph)

    def from_base(user: fx.Node, base: fx.Node, offset: Any) -> Any:
        further = _difference(user, offset, value_of(base).storage_offset(), sizes)
        with graph.inserting_before(user):
            return _offset_call(user, operator.add, _offset_call(user, _OFFSET, base), further)

    for node in graph.nodes:
        if is_wrapped_write(node):
            for prefix, base in wrappers.views(node, "storage_offset").items():
                name = f"{prefix}storage_offset"
                node.update_kwarg(name, from_base(node, base, node.kwargs[name]))
        elif node.target is not _OFFSET and node.meta.pop(FROM_BASE, False):
            node.update_arg(len(node.args) - 1, from_base(node, node.all_input_nodes[0], node.args[-1]))


def absolute_offset_readers(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield the calls that depend on where in its storage a tensor begins, as through the model's own `as_strided`.

    They stay outside the pieces. Inductor takes that place to be fixed, and so a piece is compiled as if it were 0.
    """
    for node in graph.nodes:
        if not _uses_absolute_offset(node):
            continue
        root = effects.root(node.all_input_nodes[0])
        if root.op != "placeholder" and _begins_its_storage(value_of(root)):
            continue
        if effects.is_view(node):
            yield from (user for view in effects.aliases(node) for user in view.users)
        else:
            yield node


def _begins_its_storage(value: Any) -> bool:
    return isinstance(value, Tensor) and offset_of(value) == 0


def _uses_absolute_offset(node: fx.Node) -> bool:
    if node.target is _OFFSET:
        return FROM_BASE not in node.meta
    if not isinstance(node.target, operators.OpOverload) or "as_strided" not in node.target.name():
        return False
    offset = arguments(node).get("storage_offset")
    return offset is not None and FROM_BASE not in getattr(offset, "meta", ())


def _pin_data_dependent_offsets(graph: fx.Graph, sizes: Sizes) -> None:
    """Have the query for such a view's offset answer as if its base began where it did in tracing, like all others."""
    for query in graph.find_nodes(op="call_function", target=_OFFSET):
        view = query.all_input_nodes[0]
        if sizes.knows(value_of(query)) or (base := effects.root(view)) is view:
            continue
        traced_start = _known(query, value_of(base).storage_offset(), sizes)
        with graph.inserting_before(query):
            offsets = [_offset_call(query, _OFFSET, tensor) for tensor in (view, base)]
            pinned = edit.call(query, operator.add, edit.call(query, operator.sub, *offsets), traced_start)
        query.replace_all_uses_with(pinned)
        graph.erase_node(query)


def _difference(user: fx.Node, number: Any, start: Any, sizes: Sizes) -> Any:
    """Return `number - start`, from the inputs' sizes if it follows from them, or else computed before `user`."""
    if sizes.knows(distance := value_of(number) - start):
        return sizes.node(distance)
    known_start = _known(user, start, sizes)
    with user.graph.inserting_before(user):
        return edit.call(user, operator.sub, number, known_start)


def _known(user: fx.Node, start: Any, sizes: Sizes) -> Any:
    if not sizes.knows(start):
        raise NotImplementedError(
            f"An op writes a view at {where(user)}, and where its base begins in its storage is not known. "
            "Pass the op the whole tensor and an index, or write a clone and copy it back"
        )
    return sizes.node(start)


def _offset_call(like: fx.Node, op: Any, *args: Any) -> fx.Node:
    call = edit.call(like, op, *args)
    call.meta[FROM_BASE] = True
    return call
