"""The built-in passes by name, in the order in which they run. Observers see them as they see a user's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

from torch import fx

from fxgraft.graph.subgraphs import graphs_to_edit
from fxgraft.lower.options import Lowering
from fxgraft.observer import Observer
from fxgraft.passes.chosen_backends import open_to_chosen_backends
from fxgraft.passes.fp32_accumulate import widen_products
from fxgraft.passes.in_place import put_writes_in_place
from fxgraft.passes.shared_heads import share_heads
from fxgraft.passes.tied_gradients import add_rows_in_place
from fxgraft.rewrite.runner import observed

BuiltInPass = Callable[[fx.GraphModule], object]


def functional_passes(lowering: Lowering, shares_heads: bool) -> dict[str, BuiltInPass]:
    """Return the passes that follow the user's, on the functional graph."""
    wanted: dict[str, tuple[object, BuiltInPass]] = {
        "decompose": (lowering.decompose, lowering.decompose_calls),
        "fp32_accumulate": (lowering.fp32_accumulate, lambda module: list(map(widen_products, graphs_to_edit(module)))),
        "preserve": (lowering.preserve, lowering.mark_preserved),
        "shared_heads": (shares_heads, lambda module: share_heads(module.graph)),
        "sdpa_backends": (True, open_to_chosen_backends),
    }
    return {name: function for name, (is_on, function) in wanted.items() if is_on}


def mutating_passes(
    rebuilt_outputs: Collection[int], observer: Observer, adds_rows: bool = False
) -> dict[str, BuiltInPass]:
    """Return the passes that run on each inference, forward and backward graph, after which it has mutations."""
    in_place = functools.partial(put_writes_in_place, rebuilt_outputs=rebuilt_outputs, copied=observer.copied)
    passes: dict[str, BuiltInPass] = {"writes_in_place": lambda module: in_place(module.graph)}
    return passes | ({"tied_gradients": lambda module: add_rows_in_place(module.graph)} if adds_rows else {})


def run_built_in(passes: Mapping[str, BuiltInPass], module: fx.GraphModule, observer: Observer) -> None:
    for name, function in passes.items():
        with observed(f"fxgraft.{name}", module.graph, observer, post_grad=False):
            function(module)
