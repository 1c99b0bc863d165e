"""Giving `dist.all_reduce(x)` and its functional twin one lowered form, in a model and in a pattern."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fxgraft._torch import fakes
from fxgraft.graph.traits import is_collective


class FunctionalCollectives(TorchFunctionMode):
    """Calls what Dynamo would in the place of each of `torch.distributed`'s collectives."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) != "torch.distributed.distributed_c10d":
            return func(*args, **kwargs)
        from torch.distributed._functional_collectives import REDUCE_OP_TO_STR, traceable_collective_remaps

        if func not in traceable_collective_remaps:
            return func(*args, **kwargs)
        given = dict(inspect.signature(func).bind(*args, **kwargs).arguments)
        if "op" in given:
            given["op"] = REDUCE_OP_TO_STR[given["op"]]
        remapped: Any = traceable_collective_remaps[func]
        return remapped(**given)


def drop_copies_back(graph: fx.Graph) -> None:
    """A collective that works in place lowers to a functional one, and a copy of its result that changes nothing."""
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        result: Any = copy.args[1]
        if is_collective(getattr(result, "target", None)) and len(result.users) == 1 and _form(result) == _form(copy):
            copy.replace_all_uses_with(result)
            graph.erase_node(copy)


def _form(node: fx.Node) -> list[Any]:
    value = node.meta["val"]
    return [value.dtype, value.device, *map(fakes.to_sympy, (*value.shape, *value.stride(), value.storage_offset()))]
