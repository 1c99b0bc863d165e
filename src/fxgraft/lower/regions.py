"""Opening the regions that `torch.compiler.nested_compile_region` marks, so that no pattern is cut at their edge."""

from __future__ import annotations

import operator

import torch
from torch import fx

from fxgraft.graph import edit
from fxgraft.graph.values import attribute


def inline_regions(captured: fx.GraphModule) -> None:
    graph = captured.graph
    for call in graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        if not all(user.target is operator.getitem for user in call.users):
            continue
        reference, _, *inputs = call.args
        body = attribute(reference)
        inline_regions(body)
        with graph.inserting_before(call):
            outputs, _ = edit.inline(graph, body, inputs)
        for item in list(call.users):
            item.replace_all_uses_with(outputs[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(call)
        edit.erase_unused([reference])
        captured.recompile()
