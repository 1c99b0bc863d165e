"""Whether a custom op keeps the promises of its schema and its fake, on which every later stage relies."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from fxgraft._torch import fakes
from fxgraft.graph import called_op, effects, op_name
from fxgraft.graph.values import describe, value_of
from fxgraft.testing.trials.evaluate import call
from fxgraft.testing.values.tensors import has_storage, same_bytes, storage_key, unlike_fake, whole


@dataclass(frozen=True)
class Breach:
    """A broken promise of one call. `inputs` are the values of `node.all_input_nodes`."""

    node: fx.Node
    inputs: Sequence[Any]
    sentence: str
    written: int | None = None
    """The input that was written."""
    aliased: tuple[int, int] | None = None
    """The result, and the input whose storage it shares."""
    promised: tuple[int, str, Any] | None = None
    """The result, one of its properties, and the value that the fake gave that."""


class Auditor:
    """Runs a graph's calls. An undeclared write is undone, and the first breach by an op not `excused` is kept."""

    def __init__(self, excused: Collection[Any] = ()) -> None:
        self._excused = excused
        self.breach: Breach | None = None

    def __call__(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not effects.is_custom(node):
            return call(node, args, kwargs)
        given = _values_by_node(node, args, kwargs)
        inputs = [given[each] for each in node.all_input_nodes]
        declared = {storage_key(given[each]) for each in effects.written(node)} | {None}
        saved = {at: whole(each).clone() for at, each in enumerate(inputs) if storage_key(each) not in declared}
        try:
            result = call(node, args, kwargs)
        finally:
            written = [at for at, data in saved.items() if not same_bytes(whole(inputs[at]), data)]
            for at in written:
                whole(inputs[at]).copy_(saved[at])
        if self.breach is None and called_op(node) not in self._excused:
            self.breach = _breach(node, inputs, fakes.tree_leaves(result), written)
        return result


def _values_by_node(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[fx.Node, Any]:
    leaves, layout = fakes.tree_flatten((node.args, node.kwargs))
    pairs = zip(leaves, layout.flatten_up_to((args, kwargs)), strict=True)
    return {each: value for each, value in pairs if isinstance(each, fx.Node)}


def _breach(node: fx.Node, inputs: Sequence[Any], results: Sequence[Any], written: Sequence[int]) -> Breach | None:
    name = op_name(node)
    if written:
        sentence = f"{name} writes to an argument ({describe(inputs[written[0]])}) that its schema does not declare"
        return Breach(node, inputs, sentence, written=written[0])
    keys = [storage_key(each) for each in inputs]
    for at, (real, fake) in enumerate(zip(results, fakes.tree_leaves(value_of(node)), strict=False)):
        if not (has_storage(real) and isinstance(fake, Tensor)):
            continue
        if effects.viewed(node) is None and real.numel() and storage_key(real) in keys:
            sentence = f"{name} returns memory of one of its arguments, where its schema promises a new tensor"
            return Breach(node, inputs, sentence, aliased=(at, keys.index(storage_key(real))))
        if wrong := unlike_fake(real, fake, strides_count=_has_traced_layout(node, inputs)):
            kind, got, promised = wrong
            sentence = f"{name} returns a tensor with {kind} {got}, where its fake says {promised}"
            return Breach(node, inputs, sentence, promised=(at, kind, promised))
    return None


def _has_traced_layout(node: fx.Node, inputs: Sequence[Any]) -> bool:
    pairs = zip(inputs, map(value_of, node.all_input_nodes), strict=True)
    return not any(unlike_fake(real, fake) for real, fake in pairs if has_storage(real))
