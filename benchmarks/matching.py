"""Twenty rules over long graphs: our matcher beside Inductor's `PatternMatcherPass`, in one run.

Each rule is `first(a) * second(b)`. Blocks of ten nodes each hold one site, or with `--sites-in N`, one block in N
does and the others hold a near miss. Building the rules and the graph is not timed.
"""

import argparse
import gc
import itertools
import time

import torch
from torch import fx
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement
from torch._subclasses import FakeTensorMode

import fxgraft as fg
from fxgraft.rewrite import name_passes, run_passes

aten = torch.ops.aten
FIRSTS = [aten.sin.default, aten.cos.default, aten.tanh.default, aten.erf.default, aten.atan.default]
SECONDS = [aten.exp.default, aten.abs.default, aten.neg.default, aten.floor.default]
KINDS = list(itertools.product(FIRSTS, SECONDS))


@fg.op("bench::fused")
def fused(a: torch.Tensor, b: torch.Tensor, kind: int) -> torch.Tensor:
    first, second = KINDS[kind]
    return first(a) * second(b)


def functions(kind):
    first, second = KINDS[kind]

    def pattern(a, b):
        return first(a) * second(b)

    def replacement(a, b):
        return torch.ops.bench.fused.default(a, b, kind)

    return pattern, replacement


def build(nodes, sites_in):
    graph, mode = fx.Graph(), FakeTensorMode()

    def valued(node):
        with mode:
            node.meta["val"] = torch.empty(4, 8)
        return node

    def call(op, *args):
        return valued(graph.call_function(op, args))

    x, y = valued(graph.placeholder("x")), valued(graph.placeholder("y"))
    for block in range(nodes // 10):
        first, second = KINDS[block // sites_in % len(KINDS)]
        x = call(aten.mul.Tensor, call(first, x), call(aten.ceil.default if block % sites_in else second, y))
        for op in (aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor):
            x = call(op, call(aten.sign.default, x), y)
        x = call(aten.round.default, x)
    graph.output((x,))
    return fx.GraphModule(torch.nn.Module(), graph), mode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites-in", type=int, nargs="+", default=[1, 50])
    example = torch.ones(2, 3), torch.ones(2, 3)
    ours, stock = (
        name_passes(fg.Rule(*functions(kind), example=example) for kind in range(len(KINDS))),
        PatternMatcherPass(),
    )
    for kind in range(len(KINDS)):
        register_replacement(*functions(kind), list(example), fwd_only, stock)

    def with_stock(graph):
        with torch._inductor.virtualized.V.set_fake_mode(mode):
            return stock.apply(graph)

    print("nodes  sites  fxgraft  a node    Inductor  ratio")
    for sites_in, nodes in itertools.product(parser.parse_args().sites_in, (2_000, 6_000, 20_000)):
        seconds = []
        for run in (lambda graph: run_passes(ours, graph), with_stock):
            module, mode = build(nodes, sites_in)
            gc.collect()
            start = time.perf_counter()
            sites = run(module.graph)
            seconds.append(time.perf_counter() - start)
            assert sites == len(range(0, nodes // 10, sites_in)), sites
        mine, peer = seconds
        print(f"{nodes:5}  {sites:5}  {mine:5.2f} s  {mine / nodes * 1e6:3.0f} us  {peer:8.2f} s  {peer / mine:4.1f}x")


if __name__ == "__main__":
    main()
