"""A graph as the Python function that FX writes for it, with no graph or fake tensor kept alive."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxgraft._torch import operators
from fxgraft._torch.operators import OpOverload


class PythonCode:
    """This runs the function `code`, whose globals are `scope` and whose `self` holds `constants`. It calls `ops`."""

    def __init__(
        self, code: types.CodeType, scope: dict[str, Any], constants: Mapping[str, Any], ops: frozenset[str]
    ) -> None:
        self._parts, self.ops = (code, scope, constants, ops), ops
        self._run = types.MethodType(types.FunctionType(code, scope), types.SimpleNamespace(**constants))

    @staticmethod
    def of(module: fx.GraphModule) -> PythonCode:
        forward: Any = fx.GraphModule(module, module.graph).forward
        nodes = module.graph.nodes
        names = [str(node.target) for node in nodes if node.op in ("get_attr", "call_module")]
        owners = {name: getattr(module, name) for name in {name.partition(".")[0] for name in names}}
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            branches = [str(branch.target) for branch in node.args[1:3] if isinstance(branch, fx.Node)]
            owners |= {name: PythonCode.of(getattr(module, name)) for name in branches if name in owners}
        scope = {name: value for name, value in forward.__globals__.items() if name in forward.__code__.co_names}
        ops = frozenset(operators.packet_name(node.target) for node in nodes if isinstance(node.target, OpOverload))
        return PythonCode(forward.__code__, scope, owners, ops)

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonCode, self._parts
