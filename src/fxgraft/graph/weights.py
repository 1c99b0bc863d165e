"""Which values of a lowered graph come from weights alone."""

from __future__ import annotations

from torch import fx

from fxgraft.graph import edit, effects
from fxgraft.graph.meta import WEIGHT


def weight_ancestors(node: fx.Node) -> list[fx.Node] | None:
    """Return the node and all that it is computed from, in order; None if that is more than weights and constants."""
    found = edit.ancestors(node, _may_be_fixed)
    return sorted(found) if all(map(_may_be_fixed, found)) else None


def _may_be_fixed(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return bool(node.meta.get(WEIGHT))
    return not effects.has_effect(node) and not effects.may_differ_from_twin(node)
