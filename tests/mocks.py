"""A delegate for tests, and a way to run a program on one."""

import operator

import torch
import watching
from torch.utils import _pytree as pytree

import fxgraft as fg


class Mock:
    """Takes ATen ops: `only` those, or all `but` those. Like a real runtime, it works on contiguous copies."""

    def __init__(self, only=None, but=(), name="Mock"):
        self.only, self.but, self.name = only, but, name
        self.compiled, self.calls = [], 0

    def supports(self, node):
        if getattr(node.target, "namespace", None) != "aten" or _calls(node, self.but):
            return False
        return self.only is None or _calls(node, self.only)

    def compile(self, graph_module, example_inputs):
        calls = [node for node in graph_module.graph.nodes if node.op == "call_function"]
        results = graph_module.graph.output_node().args[0]
        # Raised here, a failed assertion would only make the block fall back.
        clean = (
            all(node.target is operator.getitem or self.supports(node) for node in calls)
            and not any(node.target is not operator.getitem and node.target._schema.is_mutable for node in calls)
            and len(set(results)) == len(results)
            and all(node.op == "call_function" for node in results)
        )
        self.compiled.append(graph_module)

        def run(*args):
            assert clean, graph_module.graph
            self.calls += 1
            return _fresh(graph_module(*_fresh(args)))

        return run


def _calls(node, ops):
    return any(fg.graph.is_call(node, op) for op in ops)


def _fresh(values):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), values)


def offloaded(program, *calls, delegate, dynamic=False, backend=None, **options):
    """Assert that each call does what it does in eager. Returns the `Watch`, which has the `blocks`."""
    offload = fg.Offload(delegate, **options)
    return watching.agrees(program, *calls, dynamic=dynamic, offload=offload, tune=False, **backend or {})
