"""Carrying a call through AOTAutograd unopened.

Tracing opens every composite op, and torch.export prevents that only by patching the op's kernels. Here an opaque op
of our own stands in for the call while tracing runs, and is swapped for the real thing in the traced graph.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft._torch import fakes, sdpa
from fxgraft._torch.operators import OpOverload
from fxgraft.graph.traits import is_dispatched


@dataclass
class Hidden:
    """A call from tensors and sizes to new tensors."""

    run: Callable[[list[torch.Tensor], list[Any]], Sequence[torch.Tensor]]
    """Gives the results, for fake arguments."""
    emit: Callable[[fx.Node, list[Any], list[Any]], Sequence[fx.Node]]
    """Adds the call's nodes, given the stand-in node and its arguments, and returns a node for each result."""


_hidden: weakref.WeakValueDictionary[int, Hidden] = weakref.WeakValueDictionary()
_keys = itertools.count()


def _run(tensors: list[torch.Tensor], sizes: list[Any], key: int) -> list[torch.Tensor]:
    return list(_hidden[key].run(tensors, sizes))


_library = torch.library.Library("fxgraft_tracing", "FRAGMENT")
_library.define("stand_in(Tensor[] tensors, SymInt[] sizes, int key) -> Tensor[]")
_library.impl("stand_in", _run, "CompositeExplicitAutograd")
_library.impl("stand_in", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fxgraft_tracing::stand_in", _run, lib=_library)
_STAND_IN = torch.ops.fxgraft_tracing.stand_in.default


class StandIns:
    """The calls hidden during one trace."""

    def __init__(self, whole: frozenset[OpOverload]) -> None:
        self._whole = frozenset(filter(can_stay_whole, whole))
        self._calls: dict[int, Hidden] = {}
        self._backends = sdpa.enabled_backends()

    def chosen_backends(self) -> sdpa.Backends | None:
        """Return the attention backends that the code being traced has chosen by now, if it has."""
        backends = sdpa.enabled_backends()
        return None if backends == self._backends else backends

    def call(self, hidden: Hidden, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> list[torch.Tensor]:
        key = next(_keys)
        _hidden[key] = self._calls[key] = hidden
        return _STAND_IN(tensors, sizes, key)

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Hide the ops that are to stay whole. Only for code that needs no gradient.

        Below autograd, a composite op reaches a dispatch mode unopened, after autocast has cast its arguments.
        """
        if not self._whole:
            yield
            return
        with torch._C._AutoDispatchBelowAutograd(), _Catch(self._whole, self._hide_op):
            yield

    def expand(self, module: fx.GraphModule) -> None:
        """Put the hidden calls into the traced graph."""
        for each in module.modules():
            if isinstance(each, fx.GraphModule) and self._calls:
                for node in each.graph.find_nodes(op="call_function", target=_STAND_IN):
                    self._expand(node)
                if each is not module:
                    each.recompile()

    def _expand(self, node: fx.Node) -> None:
        tensors, sizes, key = node.args
        with node.graph.inserting_before(node):
            results: Any = self._calls[key].emit(node, list(tensors), list(sizes))  # type: ignore[index, arg-type]
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            node.graph.erase_node(user)
        node.graph.erase_node(node)

    def _hide_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        leaves, structure = fakes.tree_flatten((args, kwargs))
        tensors = [i for i, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
        sizes = [i for i, each in enumerate(leaves) if isinstance(each, torch.SymInt)]
        constants = [None if i in tensors + sizes else each for i, each in enumerate(leaves)]
        single = [str(each.type) for each in op._schema.returns] == ["Tensor"]
        chosen = self.chosen_backends()

        def arguments(values: list[Any]) -> Any:
            given = dict(zip(tensors + sizes, values, strict=True))
            return fakes.tree_unflatten([given.get(i, each) for i, each in enumerate(constants)], structure)

        def run(tensors: list[Any], sizes: list[Any]) -> list[torch.Tensor]:
            args, kwargs = arguments(tensors + sizes)
            # The cache of fake results would give attention the strides of whichever backend it saw first.
            return fakes.tree_leaves((op.decompose if op is sdpa.PUBLIC else op)(*args, **kwargs))

        def emit(stand_in: fx.Node, tensors: list[Any], sizes: list[Any]) -> list[fx.Node]:
            values = stand_in.meta["val"]
            call = stand_in.graph.call_function(op, *arguments(tensors + sizes))
            call.meta = stand_in.meta | {"val": values[0] if single else tuple(values), "original_aten": op}
            if chosen is not None:
                call.meta[sdpa.CHOSEN_BACKENDS] = chosen
            if single:
                return [call]
            items = [stand_in.graph.call_function(operator.getitem, (call, i)) for i in range(len(values))]
            for item, value in zip(items, values, strict=True):
                item.meta = call.meta | {"val": value}
            return items

        results = self.call(Hidden(run, emit), [leaves[i] for i in tensors], [leaves[i] for i in sizes])
        return results[0] if single else results if len(op._schema.returns) == 1 else tuple(results)


def can_stay_whole(op: OpOverload) -> bool:
    """Whether `op` is a composite that returns new tensors and nothing else, so that it can stand in a graph."""
    schema = op._schema
    return (
        is_dispatched(op)
        and op._can_decompose()
        and all(each.alias_info is None for each in schema.arguments)
        and torch.Tag.maybe_aliasing_or_mutating not in op.tags
        and bool(schema.returns)
        and all(str(each.type) in ("Tensor", "List[Tensor]") for each in schema.returns)
    )


class _Catch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ops: frozenset[OpOverload], hide: Callable[[OpOverload, Any, Any], Any]) -> None:
        super().__init__()
        self._ops, self._hide = ops, hide

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._ops:
            return self._hide(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
