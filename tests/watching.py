"""Compile a program, compare all that a caller can see with eager, and record what the stages did."""

import copy
import itertools
from collections import Counter

import torch
from torch.utils import _pytree as pytree

import fxgraft as fg
from fxgraft.observer import Observer

ops = torch.ops.watching


@torch.library.custom_op("watching::barrier", mutates_args=())
def barrier(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


barrier.register_fake(lambda x: x.new_empty(x.shape))
barrier.register_autograd(lambda ctx, grad: grad)


@fg.op("watching::opaque")
def opaque(x: torch.Tensor) -> torch.Tensor:
    """A barrier with no backward formula, so that a site's backward stays the pattern's."""
    return x.clone(memory_format=torch.contiguous_format)


written_at = []
"""The address of each tensor that `scale_` or `store_` has written."""


@torch.library.custom_op("watching::scale_", mutates_args=("x",))
def scale_(x: torch.Tensor, factor: float) -> None:
    written_at.append(x.data_ptr())
    x.mul_(factor)


@torch.library.custom_op("watching::store_", mutates_args=("cache",))
def store_(cache: torch.Tensor, row: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    written_at.append(cache.data_ptr())
    cache.index_copy_(0, at, row)
    return cache.sum(0)


store_.register_fake(lambda cache, row, at: cache.new_empty(cache.shape[1:]))


class Watch(Observer):
    def __init__(self):
        self.sites, self.copies = Counter(), Counter()
        self.refusals, self.finals, self.pieces = [], [], []
        self.graphs, self.blocks = 0, []

    def lowered(self, graph_module, joint):
        self.graphs += 1

    def fired(self, name, site):
        self.sites[name] += 1

    def refused(self, refusal):
        self.refusals.append(refusal)

    def copied(self, name):
        self.copies[name] += 1

    def final(self, graph_module, role):
        self.finals.append(graph_module)

    def offloaded(self, blocks, role):
        self.blocks.extend(blocks)

    def shared(self, pieces, role):
        self.pieces.extend(pieces)

    @property
    def count(self):
        return sum(self.sites.values())

    @property
    def reasons(self):
        return " | ".join(refusal.reason for refusal in self.refusals)

    @property
    def unique(self):
        return len({piece.key for piece in self.pieces})

    def calls(self, op):
        return fg.graph.find_all(self.finals[0], op)


def _seen(program, args):
    torch.manual_seed(1)
    outputs, structure = pytree.tree_flatten(program(*args))
    inputs = [each for each in pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
    tensors = [each for each in outputs if isinstance(each, torch.Tensor)]
    if any(each.requires_grad for each in tensors):
        sum(each.float().sin().sum() for each in tensors if each.requires_grad).backward()
    storages = [each.untyped_storage().data_ptr() for each in inputs + tensors if each.numel()]
    facts = structure, [a == b for a, b in itertools.combinations(storages, 2)], [t.requires_grad for t in tensors]
    return facts, [outputs, inputs, [each.grad for each in inputs if each.is_leaf]]


def agrees(program, *calls, passes=(), dynamic=False, tolerance=1e-4, compiler="eager", fullgraph=True, **options):
    """Assert that each call does what it does in eager. Returns the `Watch`."""
    watch = Watch()
    backend = fg.Backend(passes, compiler=compiler, cache=False, **options).replace(observer=watch)
    torch.compiler.reset()
    compiled = torch.compile(program, backend=backend, dynamic=dynamic, fullgraph=fullgraph)
    for args in calls:
        expected_facts, expected = _seen(program, copy.deepcopy(args))
        facts, actual = _seen(compiled, copy.deepcopy(args))
        assert facts == expected_facts
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert watch.graphs
    return watch


def tensors(*shapes, **options):
    return tuple(torch.randn(shape, **options) for shape in shapes)
