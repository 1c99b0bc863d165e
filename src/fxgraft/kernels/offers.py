"""The kernels that we offer to the autotuner."""

from __future__ import annotations

from torch import fx

from fxgraft.graph import OpSet
from fxgraft.kernels.fastest import Fastest
from fxgraft.kernels.int8.rules import DIRECT, int8_linear
from fxgraft.kernels.linear.candidates import LINEAR

_OFFERS = [(OpSet(["aten::mm", "aten::addmm"]), LINEAR), (OpSet(int8_linear), DIRECT)]


def built_in_offers(graph: fx.Graph) -> list[Fastest]:
    """Return those that could have a site in the graph, so that no other's pattern is traced."""
    calls = {node.target: node for node in graph.nodes if node.op == "call_function"}.values()
    return [offer for needed, offer in _OFFERS if any(map(needed.matches, calls))]
