"""How long does planning take? A chain of residual blocks with one unsupported op in ten, beside torch's partitioner.

python benchmarks/offload_plan.py
"""

import functools
import timeit

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import fxgraft as fg

aten = torch.ops.aten
BRANCH = [aten.relu, aten.neg, aten.exp, aten.abs, aten.tanh, aten.relu, aten.neg, aten.exp, aten.abs]
PEER_UP_TO = 2000


class AllButTanh:
    def supports(self, node):
        return node.op == "call_function" and node.target is not aten.tanh.default

    def compile(self, graph_module, example_inputs):
        return graph_module


def chain(nodes):
    graph = fx.Graph()
    x = graph.placeholder("x")
    for _ in range(nodes // 10):
        branch = x
        for op in BRANCH:
            branch = graph.call_function(op.default, (branch,))
        x = graph.call_function(aten.add.Tensor, (x, branch))
    for node in graph.nodes:
        node.meta["val"] = torch.empty(4, 8, device="meta")
    graph.output((x,))
    return fx.GraphModule(torch.nn.Module(), graph)


def seconds(function, module, repeats):
    setup = "import gc; gc.collect(); gc.enable()"
    return min(timeit.repeat(functools.partial(function, module), setup, number=1, repeat=repeats))


def peer(module):
    support = create_op_support(lambda _, node: AllButTanh().supports(node))
    return CapabilityBasedPartitioner(module, support, allows_single_node_partition=True).propose_partitions()


if __name__ == "__main__":
    print(f"{'nodes':>7} {'fast':>9} {'global':>9} {'torch':>9}  torch / the slower of ours")
    for nodes in (500, 1000, 2000, 5000, 10000, 20000):
        module = chain(nodes)
        ours = [seconds(fg.Offload(AllButTanh(), strategy=name).plan, module, 3) for name in ("fast", "global")]
        line = f"{nodes:7} {ours[0]:8.3f}s {ours[1]:8.3f}s"
        if nodes <= PEER_UP_TO:
            theirs = seconds(peer, module, 1)
            line += f" {theirs:8.3f}s  {theirs / max(ours):.0f}"
        print(line, flush=True)
