"""The kernels that we offer to the autotuner."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from fxgraft.graph import OpSet
from fxgraft.kernels.attention.candidates import ATTENTION
from fxgraft.kernels.conv.candidates import CONVOLUTIONS
from fxgraft.kernels.fastest import Fastest
from fxgraft.kernels.int8.rules import DIRECT, int8_linear
from fxgraft.kernels.linear.candidates import LINEAR

Offers = Sequence[tuple[OpSet, Fastest]]
"""Each with the ops of which a site has at least one."""

FOR_GRAPHS: Offers = [(OpSet(["aten::convolution"]), offer) for offer in CONVOLUTIONS]
"""Those that change the strides of what passes between pieces, and so come before the cut."""
FOR_PIECES: Offers = [
    (OpSet(["aten::mm", "aten::addmm"]), LINEAR),
    (OpSet(int8_linear), DIRECT),
    (OpSet(["aten::scaled_dot_product_attention"]), ATTENTION),
]
BUILT_IN = [offer for _, offer in (*FOR_GRAPHS, *FOR_PIECES)]


def with_sites(offers: Offers, graph: fx.Graph) -> list[Fastest]:
    """Return those that could have a site in the graph, so that no other's pattern is traced."""
    calls = {node.target: node for node in graph.nodes if node.op == "call_function"}.values()
    return [offer for needed, offer in offers if any(map(needed.matches, calls))]
