"""Which calls ONNX Runtime runs.

It gets an op in a dtype only if `verified.py` lists the pair. The call, or else its decomposition, is then converted
alone and the providers are asked to load it, which finds a kernel that they lack.
"""

from __future__ import annotations

import functools
import logging
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import torch
from torch import fx

from fxgraft._torch import fakes, operators
from fxgraft._torch.operators import OpOverload
from fxgraft.delegates.onnx.builder import ONNX_DTYPES, Unconvertible
from fxgraft.delegates.onnx.convert import converter_of, is_torchs, to_model
from fxgraft.delegates.onnx.kernels import inexact_kernels
from fxgraft.delegates.onnx.session import Provider, load
from fxgraft.delegates.onnx.verified import VERIFIED
from fxgraft.graph import edit, effects
from fxgraft.graph.values import dtype_name, is_number, sizes, value_of
from fxgraft.lower.decompose import Decomposer, call_key, used_results

log = logging.getLogger(__name__)

Conversion = tuple[str, str]
"""The names of an overload and of a dtype."""

_VERIFIED = frozenset((op, dtype) for dtypes, ops in VERIFIED.items() for op in ops.split() for dtype in dtypes.split())


class Support:
    """Answers for one list of providers. The sweep passes an `allows` of its own, to try what is not listed yet."""

    _all: ClassVar[dict[str, Support]] = {}

    def __init__(
        self, providers: Sequence[Provider], allows: Callable[[Conversion], bool] = _VERIFIED.__contains__
    ) -> None:
        self.providers, self._allows = providers, allows
        self._whole: dict[Hashable, str | None] = {}
        self._decomposed: dict[Hashable, bool] = {}

    @classmethod
    def of(cls, providers: Sequence[Provider]) -> Support:
        """Return the shared answers. They hold for the installed runtime, so a process finds each once."""
        return cls._all.setdefault(repr(providers), cls(providers))

    @functools.cached_property
    def inexact(self) -> frozenset[str]:
        return inexact_kernels(self.providers)

    def why_not(self, node: fx.Node) -> str | None:
        if node.target is operator.getitem and isinstance(value_of(node.args[0]), (tuple, list)):
            return self.why_not(node.all_input_nodes[0])
        if obstacle := _obstacle(node):
            return obstacle
        if (why := self._why_not_whole(node)) is None:
            return None
        if (key := call_key(node)) not in self._decomposed:
            body = self.decomposer().body(node)
            self._decomposed[key] = body is not None and self._trial(body) is None
        return None if self._decomposed[key] else why

    def takes_whole(self, node: fx.Node) -> bool:
        return _obstacle(node) is None and self._why_not_whole(node) is None

    def decomposer(self) -> Decomposer:
        return Decomposer(self.takes_whole, self._may_decompose)

    def _may_decompose(self, node: fx.Node) -> bool:
        """A decomposition needs no sweep where it is the op's definition. Torch's others may differ at edge values."""
        if converter_of(node) is not None or _obstacle(node) is not None:
            return False
        op: Any = node.target
        is_definition = not is_torchs(node) or operators.decomposition(op) == op.decompose
        return is_definition or self._allows(conversion_of(node))

    def _why_not_whole(self, node: fx.Node) -> str | None:
        conversion = conversion_of(node)
        unlisted = f"it has no conversion for {conversion[1]} that is shown to give PyTorch's result"
        if converter_of(node) is None:
            return "its decomposition has parts that it cannot run" if self._allows(conversion) else unlisted
        if (key := call_key(node)) not in self._whole:
            self._whole[key] = self._trial(_alone(node))
        return self._whole[key] or (None if self._allows(conversion) else unlisted)

    def _trial(self, module: fx.GraphModule) -> str | None:
        try:
            load(to_model(module, self), self.providers, threads=1)
        except Unconvertible as refusal:
            return str(refusal)
        except Exception as error:
            log.debug("This cannot be loaded:\n%s", module.graph, exc_info=True)
            missing = re.search(r"implementation for (\w+)", str(error))
            return f"it has no {missing[1]} kernel for this dtype" if missing else "it cannot load the conversion"
        return None


def conversion_of(node: fx.Node) -> Conversion:
    """Return the call's op, and the dtype that holds its first result and its operands other than indices."""
    operands = [value for value in map(value_of, node.all_input_nodes) if isinstance(value, torch.Tensor)]
    operands = operands if torch.Tag.pointwise in getattr(node.target, "tags", ()) else operands[:1]
    results = [value for value in fakes.tree_leaves(value_of(node)) if isinstance(value, torch.Tensor)]
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in operands + results[:1]], torch.bool)
    return str(node.target), dtype_name(dtype)


def _obstacle(node: fx.Node) -> str | None:
    inputs = list(map(value_of, node.all_input_nodes))
    if not isinstance(node.target, OpOverload) or any(value is None for value in (value_of(node), *inputs)):
        return "it takes only dispatcher ops whose dtypes are known"
    if effects.is_random(node):
        return "its random numbers are not torch's"
    if effects.has_effect(node) or is_number(node):
        return "it takes only pure functions that give tensors"
    for tensor in (value for value in (*inputs, *used_results(node).values()) if isinstance(value, torch.Tensor)):
        if tensor.device.type != "cpu":
            return f"it takes only tensors on the CPU, not on {tensor.device.type}"
        if tensor.dtype not in ONNX_DTYPES or tensor.layout != torch.strided:
            return f"it takes no {dtype_name(tensor.dtype)} tensors of layout {tensor.layout}"
        if 0 in sizes(tensor.shape) or fakes.depends_on_data(tensor):
            return "it treats empty tensors differently"
    return None


def _alone(node: fx.Node) -> fx.GraphModule:
    """A graph of the call, with the results that are used."""
    module = edit.extract([node], node.all_input_nodes, [node])
    value, end = value_of(node), module.graph.output_node()
    if isinstance(value, (tuple, list)):
        call = end.all_input_nodes[0]
        with module.graph.inserting_before(end):
            items = [edit.call(call, operator.getitem, call, i) for i in used_results(node)]
        end.args = (tuple(items),)
    return module
