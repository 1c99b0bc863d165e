"""The other kernels that tuning may put in a site's place."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fxgraft._torch.operators import OpOverload
from fxgraft.graph import called_op, edit
from fxgraft.ops import lookup


def rivals(module: fx.GraphModule) -> Iterator[tuple[str, fx.GraphModule]]:
    """For each kernel but the latest of each op in the graph: its name, and a copy that runs it wherever it applies."""
    called = dict.fromkeys(called_op(node) for node in module.graph.nodes if node.op == "call_function")
    for op in filter(None, (lookup(each) for each in called if isinstance(each, OpOverload))):
        for kernel in op.kernels[:-1]:
            rival = edit.working_copy(module.graph)
            for node in rival.graph.nodes:
                if node.target is op.overload:
                    node.target = op.pinned(kernel)
                elif node.op == "call_function" and called_op(node) is op.overload:
                    node.update_arg(0, op.pinned(kernel))
            yield kernel.name, rival
