"""Linear layers that read one value: three are `qkv`, and two are `gate_up`. They come in the order in which they run.

Any of them may lack a bias or keep its weight transposed, so a spelling is made for each group that the graph has.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, fx

from fxgraft.graph import op_name, traits
from fxgraft.graph.meta import ORIGIN
from fxgraft.graph.source import where
from fxgraft.patterns.library import LibraryPattern
from fxgraft.patterns.products import BIAS, TURNED, WEIGHT, X
from fxgraft.rewrite.forms import MATMUL, kinds_of
from fxgraft.rewrite.graph_index import GraphIndex
from fxgraft.rewrite.pattern import Spelling, with_parameters
from fxgraft.rewrite.search import readers
from fxgraft.rewrite.terms import Ref

_PARENTS: tuple[Callable[[str], str], ...] = (lambda path: path, lambda path: path.rpartition(".")[0])
"""Of the layers that read a value, those belong together that run in one module, or else that have one parent."""


class _Layer(NamedTuple):
    node: fx.Node
    x: Ref
    is_turned: bool
    has_bias: bool


def _layer_at(index: GraphIndex, node: fx.Node) -> _Layer | None:
    if MATMUL not in kinds_of(node.target) or ORIGIN in node.meta:  # A replacement's product is no layer of the model.
        return None
    form, bias = index.forms(index.ref(node).term)[0], None
    if form.kind == "aten::add":
        form, bias = index.forms(form.operands[0].term)[0], form.operands[1]
    elif len(later := list(readers(node))) == 1 and op_name(later[0]) == "aten::add.Tensor":
        added = index.operands(index.ref(later[0]).term)
        bias = next((other for other in added if isinstance(other, Ref) and len(other.shape) == 1), None)
    if form.kind != MATMUL or not any(len(ref.shape) == 2 for ref in form.operands[1].chain()):
        return None
    x, weight = form.operands
    is_turned = not any(getattr(ref.node, "target", None) in traits.PERMUTES for ref in weight.chain()[:-1])
    return _Layer(node, x, is_turned, bias is not None)


def _group_of(index: GraphIndex, node: fx.Node) -> list[_Layer]:
    """Return in order the linear layers that read what this one reads, and belong with it."""
    if (own := _layer_at(index, node)) is None:
        return []
    layers = filter(None, (_layer_at(index, reader) for reader in sorted(set(readers(own.x.term.node)))))
    alike = [layer for layer in layers if layer.x.term is own.x.term and layer.x.layout == own.x.layout]
    for parent in _PARENTS if len(alike) > 2 else ():
        groups = defaultdict(list)
        for layer in alike:
            groups[parent(where(layer.node).module)].append(layer)
        if len(group := groups[parent(where(node).module)]) > 1:
            return group
        alike = [group[0] for group in groups.values() if len(group) == 1]
    return alike


def _feeds_attention(node: fx.Node) -> bool:
    """Return whether attention reads a value as it is, or once it has joined a KV cache."""
    names = {reader: op_name(reader) for reader in readers(node)}
    onward = (reader for reader, name in names.items() if name.startswith(("aten::cat", "aten::index_copy")))
    return any("attention" in name or "bmm" in name for name in names.values()) or any(map(_feeds_attention, onward))


@functools.cache
def _spelling(layers: tuple[tuple[bool, bool], ...]) -> Spelling:
    """Spell layers of which each says whether its weight is turned, and whether it has a bias."""

    def arguments(x: Tensor, *rest: Tensor) -> tuple[Any, ...]:
        weights = [weight.t() if is_turned else weight for weight, (is_turned, _) in zip(rest, layers, strict=False)]
        biases = iter(rest[len(layers) :])
        return x, *weights, *(next(biases) if has_bias else None for _, has_bias in layers)

    def function(*args: Tensor) -> tuple[Tensor, ...]:
        x, *rest = arguments(*args)
        return tuple(F.linear(x, weight, bias) for weight, bias in zip(rest, rest[len(layers) :], strict=False))

    def applies(x: Tensor, *rest: Tensor) -> bool:
        return [tensor.dim() for tensor in rest] == [2] * len(layers) + [1] * (len(rest) - len(layers))

    weights = [TURNED if is_turned else WEIGHT for is_turned, _ in layers]
    example = (X, *weights, *(BIAS for _, has_bias in layers if has_bias))
    named = with_parameters(function, ["x", *(f"weight_{i}" for i in range(len(example) - 1))])
    return Spelling(named, example, arguments, applies=applies)


class _Projections(LibraryPattern):
    def __init__(self, function: Callable[..., Any], count: int) -> None:
        super().__init__(function.__name__.lstrip("_"), [function], (X, *[WEIGHT] * count, *[BIAS] * count))
        self.count = count

    def spellings_in(self, index: GraphIndex) -> Sequence[Spelling]:
        return list(dict.fromkeys(filter(None, (self._spelling_at(index, node) for node in index.nodes(MATMUL)))))

    def admits(self, spelling: Spelling, index: GraphIndex, nodes: Iterable[fx.Node]) -> bool:
        """Return whether the products are a whole group, in order. The search pairs the last output first."""
        last, *others = dict.fromkeys(node for node in nodes if MATMUL in kinds_of(node.target))
        products = [*others, last]
        is_whole = products == sorted(products) == [layer.node for layer in _group_of(index, products[0])]
        return is_whole and spelling is self._spelling_at(index, products[0])

    def near_misses(self, index: GraphIndex) -> Iterator[tuple[fx.Node, str]]:
        for node in index.nodes(MATMUL):
            if len(group := _group_of(index, node)) > 3 and group[0].node is node:
                yield node, f"{len(group)} linear layers read its input, not {self.count}"

    def _spelling_at(self, index: GraphIndex, first: fx.Node) -> Spelling | None:
        group = _group_of(index, first)
        if len(group) != self.count or group[0].node is not first:
            return None
        if self.count == 2 and any(_feeds_attention(layer.node) for layer in group):  # The keys and values of another.
            return None
        return _spelling(tuple((layer.is_turned, layer.has_bias) for layer in group))


def _qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    v_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return F.linear(x, q_weight, q_bias), F.linear(x, k_weight, k_bias), F.linear(x, v_weight, v_bias)


def _gate_up(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    return F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias)


qkv, gate_up = _Projections(_qkv, 3), _Projections(_gate_up, 2)
qkv.document("gives the results of three linear layers that read `x`, in the model's order. Any bias may be None.")
gate_up.document("gives the results of two linear layers that read `x`, in the model's order. Any bias may be None.")
