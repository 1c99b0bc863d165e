"""Carrying a call through AOTAutograd unopened.

Tracing opens every composite op, and torch.export prevents that only by patching the op's kernels. Here an opaque op
of our own stands in for the call while tracing runs, and is swapped for the real thing in the traced graph.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes, operators, sdpa, tracing
from fxgraft._torch.operators import OpOverload
from fxgraft.graph import edit, traits
from fxgraft.graph.meta import CHOSEN_BACKENDS
from fxgraft.graph.subgraphs import graphs_to_edit


@dataclass
class Hidden:
    """A hidden call takes tensors and sizes, and gives new tensors."""

    run: Callable[[list[torch.Tensor], list[Any]], Sequence[torch.Tensor]]
    """It gives the results, for fake arguments."""
    emit: Callable[[fx.Node, list[Any], list[Any]], Sequence[fx.Node]]
    """It adds the call's nodes, given the stand-in node and its arguments, and returns a node for each result."""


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
    """This holds the calls that are hidden during one trace."""

    def __init__(self, preserved: frozenset[OpOverload]) -> None:
        self._preserved = frozenset(filter(traits.can_be_preserved, preserved))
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

    def catching(self) -> AbstractContextManager[None]:
        """Hide the preserved ops for a `with` block, which must need no gradient."""
        return tracing.intercepting(self._preserved, self._hide_op) if self._preserved else nullcontext()

    def expand(self, module: fx.GraphModule) -> None:
        """Put the hidden calls into the traced graph."""
        for graph in graphs_to_edit(module) if self._calls else ():
            for node in graph.find_nodes(op="call_function", target=_STAND_IN):
                tensors, sizes, key = node.args
                with graph.inserting_before(node):
                    results = self._calls[key].emit(node, list(tensors), list(sizes))
                edit.replace_items(node, results)

    def _hide_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        leaves, structure = fakes.tree_flatten((args, kwargs))
        tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        sizes = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.SymInt)]
        constants = [None if i in tensors + sizes else leaf for i, leaf in enumerate(leaves)]
        returns = operators.schema_of(op).returns
        single = [str(result.type) for result in returns] == ["Tensor"]
        chosen = self.chosen_backends()

        def arguments(values: list[Any]) -> Any:
            given = dict(zip(tensors + sizes, values, strict=True))
            return fakes.tree_unflatten([given.get(i, constant) for i, constant in enumerate(constants)], structure)

        def run(tensors: list[Any], sizes: list[Any]) -> list[torch.Tensor]:
            args, kwargs = arguments(tensors + sizes)
            # The cache of fake results would give attention the strides of whichever backend it saw first.
            return fakes.tree_leaves((op.decompose if op is sdpa.PUBLIC else op)(*args, **kwargs))

        def emit(stand_in: fx.Node, tensors: list[Any], sizes: list[Any]) -> list[fx.Node]:
            values = stand_in.meta["val"]
            call = stand_in.graph.call_function(op, *arguments(tensors + sizes))
            call.meta = stand_in.meta | {"val": values[0] if single else tuple(values), "original_aten": op}
            if chosen is not None:
                call.meta[CHOSEN_BACKENDS] = chosen
            return [call] if single else edit.items_of(call, [call.meta | {"val": value} for value in values])

        results = self.call(Hidden(run, emit), [leaves[i] for i in tensors], [leaves[i] for i in sizes])
        return results[0] if single else results if len(returns) == 1 else tuple(results)
