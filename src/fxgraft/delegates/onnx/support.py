"""Which calls ONNX Runtime can run.

A call is translated alone and the providers are asked to load it, which takes milliseconds and finds a kernel that is
missing for a dtype. The answer then holds for all calls of that op with the same dtypes, ranks and options.
"""

from __future__ import annotations

import logging
import operator
import re
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import torch
from torch import fx

from fxgraft._torch import fakes, onnx, operators
from fxgraft._torch.operators import OpOverload
from fxgraft.delegates.onnx import faults
from fxgraft.delegates.onnx.convert import to_model
from fxgraft.delegates.onnx.repairs import REPAIRS
from fxgraft.delegates.onnx.session import Provider, load
from fxgraft.graph import arguments, edit, effects
from fxgraft.graph.meta import REPAIRED
from fxgraft.graph.values import dtype_name, is_number, sizes, value_of
from fxgraft.lower.decompose import Decomposer, call_key, used_results

log = logging.getLogger(__name__)

_DTYPES = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool}
    | {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8}
)


class Support:
    _all: ClassVar[dict[str, Support]] = {}

    def __init__(self, providers: Sequence[Provider]) -> None:
        self.providers = providers
        self._trials: dict[Hashable, str | None] = {}
        self._opened: dict[Hashable, bool] = {}

    @classmethod
    def of(cls, providers: Sequence[Provider]) -> Support:
        """Answers hold for the installed runtime, so a process finds each once."""
        return cls._all.setdefault(repr(providers), cls(providers))

    def why_not(self, node: fx.Node) -> str | None:
        if node.target is operator.getitem and isinstance(value_of(node.args[0]), (tuple, list)):
            return self.why_not(node.all_input_nodes[0])
        if obstacle := _obstacle(node):
            return obstacle
        if (why := self._why_not_whole(node)) is None:
            return None
        if (key := call_key(node)) not in self._opened:
            self._opened[key] = self.decomposer().body(node) is not None
        return None if self._opened[key] else why

    def takes_whole(self, node: fx.Node) -> bool:
        return _obstacle(node) is None and self._why_not_whole(node) is None

    def decomposer(self) -> Decomposer:
        # The runtime folds the transpose and the scale of attention into a product that no reshape stands around.
        return Decomposer(self.takes_whole, own=REPAIRS, whole=[torch.ops.aten.matmul.default])

    def _why_not_whole(self, node: fx.Node) -> str | None:
        if not onnx.has_converter(node.target):
            return "the exporter has no converter for it"
        if REPAIRED not in node.meta and (fault := faults.fault_in(node)):
            return fault
        if (key := _key(node)) not in self._trials:
            self._trials[key] = self._trial(node)
        return self._trials[key]

    def _trial(self, node: fx.Node) -> str | None:
        dtypes = ", ".join(dict.fromkeys(dtype_name(each.dtype) for each in _tensors(node)))
        try:
            model = to_model(_alone(node))
        except Exception:
            log.debug("%s cannot be translated", node.format_node(), exc_info=True)
            return f"the exporter cannot convert it with these arguments in {dtypes}"
        try:
            load(model, self.providers, threads=1, optimise=False)
        except Exception as error:
            log.debug("%s cannot be loaded", node.format_node(), exc_info=True)
            missing = re.search(r"implementation for (\w+)", str(error))
            return f"it has no {missing[1] if missing else 'fitting'} kernel for {dtypes}"
        return None


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = [*map(value_of, node.all_input_nodes), *used_results(node).values()]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _obstacle(node: fx.Node) -> str | None:
    if not isinstance(node.target, OpOverload) or any(value_of(each) is None for each in (node, *node.all_input_nodes)):
        return "it takes only dispatcher ops whose dtypes are known"
    if effects.is_random(node):
        return "its random numbers are not torch's"
    if effects.has_effect(node) or is_number(node):
        return "it takes only pure functions that give tensors"
    for tensor in _tensors(node):
        if tensor.device.type != "cpu":
            return f"it takes only tensors on the CPU, not on {tensor.device.type}"
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            return f"it takes no {dtype_name(tensor.dtype)} tensors of layout {tensor.layout}"
        if 0 in sizes(tensor.shape) or fakes.depends_on_data(tensor):
            return "it treats empty tensors differently"
    return None


def _key(node: fx.Node) -> Hashable:
    """The op, the dtypes and ranks, and every argument that is neither a size nor an operand."""
    given = arguments(node)
    parameters = operators.schema_of(node.target).arguments  # type: ignore[arg-type]
    parts = (
        _outline(given[each.name], exact=not re.search("SymInt|number|Tensor|float", str(each.real_type)))
        for each in parameters
    )
    return node.target, *parts, *((i, _outline(each, exact=False)) for i, each in used_results(node).items())


def _outline(argument: Any, exact: bool) -> Hashable:
    value = value_of(argument)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim(), bool(fakes.symbols_in(value))
    if isinstance(value, (list, tuple)):
        return tuple(_outline(each, exact) for each in value)
    return repr(value) if exact and not isinstance(argument, fx.Node) else type(value).__name__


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
