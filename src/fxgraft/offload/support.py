"""Which calls a delegate can take, and why it cannot take the others."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxgraft._torch import fakes, operators
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import OpSet, effects, op_name, traits
from fxgraft.graph.sizes import Sizes
from fxgraft.graph.split_marks import is_outside
from fxgraft.graph.values import is_number, value_of
from fxgraft.lower.decompose import Decomposer
from fxgraft.lower.options import is_preserved, with_lowered_variants
from fxgraft.observer import Delegate, delegate_name


class KeptOps:
    """This finds the calls of `keep_in_torch`, also where lowering decomposed them: `linear` keeps its `addmm`."""

    def __init__(self, ops: OpSet) -> None:
        self._ops = with_lowered_variants(ops)
        callers = [F.interpolate] * any(name.startswith("aten::upsample_") for name in ops.names)
        self._composites = OpSet([ops, *callers, *(op.overloadpacket for op in ops.overloads)])

    def __call__(self, node: fx.Node) -> bool:
        if not self._ops:
            return False
        if self._ops.matches(node):
            return True
        source = (node.meta.get("source_fn_stack") or [(None, None)])[-1][1]
        if not isinstance(node.target, OpOverload) or not (isinstance(source, str) or callable(source)):
            return False
        call = _call_of(source)
        return self._composites.matches(call) and op_name(call).partition(".")[0] != operators.packet_name(node.target)


@functools.lru_cache(maxsize=1024)
def _call_of(function: Any) -> fx.Node:
    """Return a call of a function or a method, alone in a graph."""
    graph = fx.Graph()
    kind = "call_method" if isinstance(function, str) else "call_function"
    return graph.create_node(kind, function, (graph.placeholder("x"),), name="f")


def why_no_delegate(node: fx.Node, kept: KeptOps, sizes: Sizes) -> str | None:
    """Return why a call stays in PyTorch whatever a delegate says, or None."""
    if effects.holds_collective(node):
        return "it holds a collective"
    if is_outside(node):
        return "it is named in split_at"
    if kept(node):
        return "it is named in keep_in_torch"
    if effects.keeps_random_state(node):
        return "it saves or restores torch's random state"
    if isinstance(node.target, OpOverload):
        if reason := _why_never(node.target):
            return reason
        if is_number(node):
            return "it gives a Python number"
    for value in map(value_of, (node, *node.all_input_nodes)):
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            return "it works on a sparse tensor"
        if isinstance(value, torch.Tensor) and (value.is_neg() or value.is_conj()):
            return "it works on a negated or conjugated view, whose memory holds other values"
        if isinstance(value, (torch.Tensor, tuple, list)) and not sizes.knows(value):
            return "its sizes do not follow from those of the inputs"
    return None


@functools.cache
def _why_never(op: OpOverload) -> str | None:
    if traits.is_ordered(op):
        return "it is a collective"
    if "as_strided" in op.name():
        return "it depends on where elements lie in memory"
    if not operators.schema_of(op).returns:
        return "it is called for its effect"
    return None


class Support:
    """This holds one delegate's answers for one graph."""

    def __init__(self, delegate: Delegate, kept: KeptOps, sizes: Sizes) -> None:
        self.delegate, self.name = delegate, delegate_name(delegate)
        self.bodies: dict[fx.Node, fx.GraphModule] = {}
        """The decomposition of each call that the delegate takes only in parts."""
        self._kept, self._sizes = kept, sizes
        self._answers: dict[fx.Node, bool] = {}
        self._decomposer = Decomposer(self._takes_part, _may_decompose, fold=True)

    def takes(self, node: fx.Node) -> bool:
        if node not in self._answers:
            fits = not self._is_too_dynamic(node)
            self._answers[node] = fits and (bool(self.delegate.supports(node)) or self._takes_decomposed(node))
        return self._answers[node]

    def why_not(self, node: fx.Node) -> str:
        explain = getattr(self.delegate, "why_not", None)
        detail = "its sizes are dynamic" if self._is_too_dynamic(node) else explain and explain(node)
        return f"it is not supported by {self.name}" + (f" ({detail})" if detail else "")

    def _is_too_dynamic(self, node: fx.Node) -> bool:
        is_static = getattr(self.delegate, "static_shapes", False)
        return is_static and bool(fakes.symbols_in([value_of(part) for part in (node, *node.all_input_nodes)]))

    def _takes_decomposed(self, node: fx.Node) -> bool:
        may_decompose = getattr(self.delegate, "decompose", True) and not is_preserved(node)
        body = self._decomposer.body(node) if may_decompose else None
        if body is None or not all(self._sizes.knows(value_of(part)) for part in body.graph.nodes if is_size(part)):
            return False
        self.bodies[node] = body
        return True

    def _takes_part(self, node: fx.Node) -> bool:
        return (
            getattr(node.target, "namespace", None) != "prims"
            and why_no_delegate(node, self._kept, self._sizes) is None
            and bool(self.delegate.supports(node))
        )


def is_size(node: fx.Node) -> bool:
    return node.op == "call_function" and is_number(node)


def _may_decompose(node: fx.Node) -> bool:
    """Return False for core ATen's functions of one element, such as `relu`, into which other ops decompose."""
    op: Any = node.target
    elementary = {torch.Tag.core, torch.Tag.pointwise} <= set(op.tags) and len(operators.schema_of(op).arguments) == 1
    return not elementary
