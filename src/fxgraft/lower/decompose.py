"""Writing one call of a lowered graph in other ops."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import fakes, operators
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import edit, effects
from fxgraft.graph.meta import OWN_VALUE
from fxgraft.graph.symbols import guards_forbidden
from fxgraft.graph.traits import aten
from fxgraft.graph.values import is_number, signature, sizes, strides, value_of, widened
from fxgraft.lower import attention
from fxgraft.lower.constants import fold_constants
from fxgraft.lower.tidy import drop_idle
from fxgraft.lower.tracing import Dialect, trace

log = logging.getLogger(__name__)


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if x.is_complex() or x.dim() == 0:
        return NotImplemented
    dims = list(dim or range(x.dim()))
    wide = widened(x)
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    variance = (centred * centred).mean(dims, keepdim=keepdim)
    if correction != 0:
        count = x.numel() // mean.numel()
        variance = variance * count / torch.sym_max(count - (1 if correction is None else correction), 0)
    return variance, mean if keepdim else mean.squeeze(dims)


def _var(*args: Any, **kwargs: Any) -> Any:
    both = _var_mean(*args, **kwargs)
    return both if both is NotImplemented else both[0]


# Torch's own go through `prims` ops, which few runtimes know.
_OURS = {**attention.DECOMPOSITIONS, aten.var_mean.correction: _var_mean, aten.var.correction: _var}
_IN_ATEN = Dialect(
    decompositions=lambda: {torch.ops.prims.convert_element_type.default: lambda x, dtype: x.to(dtype, copy=True)}
)


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    if not isinstance(op, OpOverload) or operators.schema_of(op).is_mutable:
        return None
    return _OURS.get(op) or operators.decomposition(op)


class Decomposer:
    """This decomposes calls until only calls that it `accepts` are left. Equal calls are traced once."""

    def __init__(
        self,
        accepts: Callable[[fx.Node], bool],
        may_open: Callable[[fx.Node], bool] = lambda node: True,
        fold: bool = False,
        own: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> None:
        """Take the decompositions in `own` before the usual ones."""
        self._accepts, self._may_open, self._fold, self._own = accepts, may_open, fold, own or {}
        self._bodies: dict[Hashable, fx.GraphModule | None] = {}

    def body(self, node: fx.Node, above: tuple[Any, ...] = ()) -> fx.GraphModule | None:
        """Return a graph from the call's inputs to its used results, with their strides, if there is one."""
        op: Any = node.target
        function = self._own.get(op) or decomposition_of(op)
        if op in above or function is None or not self._may_open(node):
            return None
        if any(value_of(source) is None for source in (node, *node.all_input_nodes)):
            return None
        if (key := call_key(node)) not in self._bodies:
            body = _one_step(node, function, _IN_ATEN)
            self._bodies[key] = self._accepted(body, (*above, op))
        return self._bodies[key]

    def _accepted(self, body: fx.GraphModule | None, above: tuple[Any, ...]) -> fx.GraphModule | None:
        if body is None:
            return None
        if self._fold:
            fold_constants(body, keep=lambda node: False)
        for node in list(body.graph.nodes):
            if isinstance(node.target, OpOverload) and not is_number(node) and not self._accepts(node):
                if (inner := self.body(node, above)) is None:
                    return None
                splice(node, inner)
        return body


def call_key(node: fx.Node) -> Hashable:
    """Return a key that is equal for calls that trace alike."""
    inputs = node.all_input_nodes
    arguments = fx.node.map_arg((node.args, node.kwargs), lambda source: f"%{inputs.index(source)}")
    return node.target, repr(arguments), tuple(used_results(node)), signature([value_of(source) for source in inputs])


def used_results(node: fx.Node) -> dict[int, Any]:
    """Return the values of a call's results that something reads, by position."""
    value = value_of(node)
    if not isinstance(value, (tuple, list)):
        return {0: value}
    items = all(user.target is operator.getitem for user in node.users)
    used = set(map(_position, node.users)) if items else range(len(value))
    return {position: result for position, result in enumerate(value) if result is not None and position in used}


def _position(item: Any) -> int:
    return item.args[1] % len(value_of(item.args[0]))


def inherited_meta(node: fx.Node) -> dict[str, Any]:
    """Return what the nodes that take a call's place keep of it: its source, and its marks for later stages."""
    return {key: value for key, value in node.meta.items() if key not in OWN_VALUE}


def splice(node: fx.Node, body: fx.GraphModule, made_for: fx.Node | None = None) -> None:
    """Put `body` in the call's place. It may be `made_for` a call of which more results are used."""
    graph = node.graph
    with graph.inserting_before(node):
        results, copies = edit.inline(graph, body, node.all_input_nodes, inherited_meta(node))
    if isinstance(value_of(node), Tensor):
        node.replace_all_uses_with(results[0])
        graph.erase_node(node)
    else:
        by_position = dict(zip(used_results(made_for or node), results, strict=True))
        edit.replace_items(node, [by_position.get(position) for position in range(len(value_of(node)))])
    edit.erase_unused(copies.values())


def _one_step(node: fx.Node, function: Callable[..., Any], dialect: Dialect) -> fx.GraphModule | None:
    inputs, expected = node.all_input_nodes, value_of(node)
    if is_number(node) or fakes.depends_on_data(expected):
        return None
    if not isinstance(expected, Tensor) and any(user.target is not operator.getitem for user in node.users):
        return None

    def opened(*values: Any) -> list[Tensor]:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        results = fakes.tree_leaves(function(*args, **kwargs))
        return [_like(results[position], wanted) for position, wanted in used_results(node).items()]

    mode = fakes.mode_of([*fakes.tree_leaves(expected), *map(value_of, inputs)])
    try:
        # Attention's shape rule does not note that its mask is as long as its keys, which broadcasting must know.
        with nullcontext() if node.target in attention.DECOMPOSITIONS else guards_forbidden(mode):
            examples = [fakes.fresh(value_of(source), mode, offset=True) for source in inputs]
            traced = trace(opened, examples, mode, dialect)
    except Exception:  # Torch's decompositions decline in many ways.
        log.debug("%s has no decomposition for these arguments", node.format_node(), exc_info=True)
        return None
    if traced.written or len(traced.inputs) != len(inputs):
        return None
    if not effects.is_view(node):
        _give_own_storage(traced.module.graph)
    drop_idle(traced.module.graph)
    return traced.module


def _like(result: Tensor, wanted: Tensor) -> Tensor:
    """Return the result with the dtype and strides that later calls were traced with."""
    result = result.to(wanted.dtype)
    if strides(result) != strides(wanted) and 0 not in sizes(wanted.shape):
        order = sorted(range(wanted.dim()), key=lambda dim: -fakes.hint(wanted.stride(dim)))
        if order == sorted(order):
            result = result.clone(memory_format=torch.contiguous_format)
        else:
            dense = result.permute(order).clone(memory_format=torch.contiguous_format)
            result = dense.permute([order.index(dim) for dim in range(len(order))])
        if strides(result) != strides(wanted):
            raise ValueError("the result has gaps, which no copy keeps")
    if sizes(result.shape) != sizes(wanted.shape):
        raise ValueError(f"the decomposition gives the shape {result.shape}, not {wanted.shape}")
    return result


def _give_own_storage(graph: fx.Graph) -> None:
    end = graph.output_node()
    results: list[fx.Node] = list(end.args[0])  # type: ignore[arg-type]
    taken = {node for node in graph.nodes if node.op in ("placeholder", "get_attr")}
    for position, result in enumerate(results):
        if (root := effects.root(result)) in taken:
            with graph.inserting_before(end):
                results[position] = edit.call(result, aten.clone.default, result)
        taken.add(root)
    end.args = (results,)
