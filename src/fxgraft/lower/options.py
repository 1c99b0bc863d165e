"""The user's say in lowering."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from fxgraft._torch import operators
from fxgraft._torch.operators import OpOverload, is_dispatched
from fxgraft.graph import OpSet, meta, op_name, traits
from fxgraft.graph.names import OpName
from fxgraft.graph.source import where
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.subgraphs import graphs_to_edit
from fxgraft.graph.traits import can_be_preserved
from fxgraft.lower import attention
from fxgraft.lower.decompose import Decomposer, decomposition_of, splice
from fxgraft.lower.tracing import DEFAULT, Dialect

_VARIANTS = "native_{} _{} _fused_{} _native_{}_legit _native_{}_legit_no_training _native_{}_legit_functional"


class Lowering:
    """A `Lowering` says which ops the lowered graph is written in.

    Args:
        preserve: Ops that stay one node, also for a delegate.
        decompose: Ops that are written in other ops. A name covers its lowered forms, such as `native_layer_norm`.
        fp32_accumulate: Whether float16 and bfloat16 matrix products run in float32.

    >>> backend = fg.Backend(lowering=fg.Lowering(preserve=["aten::linear"], decompose=["aten::silu"]))
    """

    def __init__(
        self, preserve: Iterable[OpName] = (), decompose: Iterable[OpName] = (), fp32_accumulate: bool = False
    ) -> None:
        self.preserve, self.decompose, self.fp32_accumulate = OpSet(preserve), OpSet(decompose), fp32_accumulate
        self._opened = with_lowered_variants(self.decompose)
        if both := self.preserve.overloads & self._opened.overloads:
            raise ValueError(f"{min(map(op_name, both))} is named both in preserve and in decompose")
        for name in self.preserve.names:
            _check_preserved(name)
        for name in self.decompose.names:
            _check_decomposed(name)

    def dialect(self) -> Dialect:
        """Return how the model, patterns and replacements are traced."""
        # Attention arrives whole even if it is to be opened: left to itself, tracing would pick a fused kernel.
        whole = (DEFAULT.preserved_ops - (self._opened.overloads - {attention.PUBLIC})) | self.preserve.overloads
        return Dialect(preserved_ops=whole, finish=self.decompose_calls if self.decompose else None)

    def opens(self, op: OpOverload) -> bool:
        """Return whether `op` is decomposed, so that no default rule should bring it in."""
        return op in self._opened.overloads

    def mark_preserved(self, module: fx.GraphModule) -> None:
        """Mark the calls that a delegate must take whole, or leave."""
        for node in filter(with_lowered_variants(self.preserve).matches, module.graph.nodes):
            meta.set_custom(node, meta.PRESERVED)

    def decompose_calls(self, module: fx.GraphModule) -> None:
        """Decompose each call of an op that is named in `decompose`."""
        decomposer = Decomposer(accepts=lambda node: not self._is_opened(node))
        for graph in graphs_to_edit(module):
            for node in [node for node in graph.nodes if self._is_opened(node) and not is_outside(node)]:
                if (body := decomposer.body(node)) is None:
                    raise ValueError(
                        f"{op_name(node)} is named in decompose, but torch has no decomposition that fits its call at "
                        f"{where(node)}"
                    )
                splice(node, body)

    def _is_opened(self, node: fx.Node) -> bool:
        return self._opened.matches(node) and decomposition_of(node.target) is not None

    def __repr__(self) -> str:
        names = f"preserve={list(self.preserve.names)}, decompose={list(self.decompose.names)}"
        return f"Lowering({names}, fp32_accumulate={self.fp32_accumulate})"


def with_lowered_variants(ops: OpSet) -> OpSet:
    """Return the ops, and their lowered selves: `native_layer_norm` for `layer_norm`, `_softmax` for `softmax`."""
    overloads = ops.overloads
    names = {operators.packet_name(op).removeprefix("aten::") for op in overloads if traits.is_aten(op)}
    packets = (operators.find_packet(f"aten::{form.format(name)}") for name in names for form in _VARIANTS.split())
    fused: list[OpOverload] = list(attention.DECOMPOSITIONS) if attention.PUBLIC in overloads else []
    return OpSet([ops, *fused, *filter(None, packets)])


def is_preserved(node: fx.Node) -> bool:
    """Return whether the user asked that this call's op stay one node."""
    return meta.has_custom(node, meta.PRESERVED)


def _overloads(name: str) -> frozenset[OpOverload]:
    if "::" not in name:
        raise ValueError(f"Lowering takes dispatcher ops, such as 'aten::gelu', and {name} is none")
    return OpSet(name).overloads


def _check_preserved(name: str) -> None:
    functional = [op for op in _overloads(name) if is_dispatched(op) and not operators.schema_of(op).is_mutable]
    if functional and all(operators.is_composite(op) and not can_be_preserved(op) for op in functional):
        raise ValueError(f"{name} cannot be preserved: it may return its input or a view of it, or more than tensors")


def _check_decomposed(name: str) -> None:
    if not any(map(decomposition_of, with_lowered_variants(OpSet(_overloads(name))).overloads)):
        raise ValueError(f"{name} is named in decompose, but torch has no decomposition for it")
