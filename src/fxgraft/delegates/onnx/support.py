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

import onnxruntime
import torch
from torch import fx

from fxgraft._torch import fakes, operators
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.machine import own_version
from fxgraft.cache.store import Cache
from fxgraft.delegates.onnx.builder import ONNX_DTYPES, Unconvertible
from fxgraft.delegates.onnx.convert import converter_of, to_model
from fxgraft.delegates.onnx.converters import short_name
from fxgraft.delegates.onnx.kernels import inexact_kernels
from fxgraft.delegates.onnx.session import Provider, Session
from fxgraft.delegates.onnx.verified import VERIFIED
from fxgraft.graph import edit, effects, op_name
from fxgraft.graph.identity import identify
from fxgraft.graph.values import dtype_name, is_number, sizes, tensors_in, value_of
from fxgraft.lower.decompose import Decomposer, call_key, splice, used_results

log = logging.getLogger(__name__)

Conversion = tuple[str, str]
"""The names of an overload and of a dtype."""

_VERIFIED = frozenset((op, dtype) for dtypes, ops in VERIFIED.items() for op in ops.split() for dtype in dtypes.split())


class OnnxSupport:
    """This judges and converts calls for some providers. The sweep passes `allows`, to try what is not listed."""

    _all: ClassVar[dict[str, OnnxSupport]] = {}

    def __init__(
        self, providers: Sequence[Provider], allows: Callable[[Conversion], bool] = _VERIFIED.__contains__
    ) -> None:
        self.providers, self._allows = providers, allows
        self._whole: dict[Hashable, str | None] = {}
        self._decomposed: dict[Hashable, bool] = {}

    @classmethod
    def of(cls, providers: Sequence[Provider]) -> OnnxSupport:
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
            body = Decomposer(self._takes_whole, self._may_decompose).body(node)
            self._decomposed[key] = body is not None and self._trial(body) is None
        return None if self._decomposed[key] else why

    def model(self, block: fx.GraphModule, cache: Cache | None) -> bytes:
        """Return the block's model. It holds no weight, so one entry of the cache serves every checkpoint."""
        if cache is None or any(map(effects.is_custom, block.graph.nodes)):  # Their decompositions are in no key.
            return self._convert(block)
        versions = torch.__version__, onnxruntime.__version__, own_version()
        key = f"{identify(block).key} {self.providers} {sorted(self.inexact)} {versions}"
        if (model := cache.get("onnx", key)) is None:
            cache.put("onnx", key, model := self._convert(block))
        return model

    def _convert(self, block: fx.GraphModule) -> bytes:
        module, decomposer = edit.working_copy(block), Decomposer(self._takes_whole, self._may_decompose)
        for node in list(module.graph.nodes):
            if isinstance(node.target, OpOverload) and not is_number(node) and not self._takes_whole(node):
                if (body := decomposer.body(node)) is None:
                    raise Unconvertible(f"{op_name(node)} has no decomposition that ONNX Runtime can run")
                splice(node, body)
        return to_model(module, self.inexact)

    def _takes_whole(self, node: fx.Node) -> bool:
        return _obstacle(node) is None and self._why_not_whole(node) is None

    def _may_decompose(self, node: fx.Node) -> bool:
        """Return whether the decomposition is swept or defines the op. Torch's others may differ at edge values."""
        if converter_of(node) is not None or _obstacle(node) is not None:
            return False
        op: Any = node.target
        is_definition = effects.is_custom(node) or operators.decomposition(op) == op.decompose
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
            Session(to_model(module, self.inexact), self.providers)
        except Unconvertible as refusal:
            return str(refusal)
        except Exception as error:
            log.debug("This cannot be loaded:\n%s", module.graph, exc_info=True)
            missing = re.search(r"implementation for (\w+)", str(error))
            return f"it has no {missing[1]} kernel for this dtype" if missing else "it cannot load the conversion"
        return None


def conversion_of(node: fx.Node) -> Conversion:
    """Return the call's op, and the dtype that holds its first result and its operands other than indices."""
    op: Any = node.target
    operands = [value for value in map(value_of, node.all_input_nodes) if isinstance(value, torch.Tensor)]
    tensors = (operands if torch.Tag.pointwise in op.tags else operands[:1]) + tensors_in(value_of(node))[:1]
    return short_name(op), dtype_name(functools.reduce(torch.promote_types, [x.dtype for x in tensors], torch.bool))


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
    """Return a graph of the call, with the results that are used."""
    module = edit.extract([node], node.all_input_nodes, [node])
    if isinstance(value_of(node), (tuple, list)):
        end = module.graph.output_node()
        call = end.all_input_nodes[0]
        with module.graph.inserting_before(end):
            end.args = (tuple(edit.call(call, operator.getitem, call, i) for i in used_results(node)),)
    return module
