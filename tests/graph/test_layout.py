"""The matcher takes equal layouts for equal elements, so each must say exactly what its chain of views does."""

import math
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft.graph import layout

SHAPES = [(2, 3, 4, 2), (6, 8), (6, 4, 2), (2, 12, 2), (4, 12), (48,), (3, 2, 8), (2, 1, 24)]


def chain(seed):
    def views(x):
        chance = random.Random(seed)
        for _ in range(6):
            dim, kind = chance.randrange(x.dim()), chance.randrange(8)
            if kind < 3:
                x = x.permute(chance.sample(range(x.dim()), x.dim()))
            elif kind < 6:
                x = x.reshape(chance.choice([each for each in SHAPES if math.prod(each) == x.numel()] or [(-1, 1)]))
            elif kind == 6:
                x = x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:])
            else:
                x = x[(slice(None),) * dim + (slice(-2, None, chance.randint(1, 2)),)]
        return x

    return views


def elements(steps, count):
    found = torch.arange(count)
    for step in steps:
        found = found.as_strided([size for size, _ in step.dims], [stride for _, stride in step.dims], step.offset)
        found = found.flatten().clone()
    return found


def layout_of(function, x):
    found = layout.whole(x.shape)
    for node in make_fx(function)(x).graph.nodes:
        found = layout.follow(found, node) if layout.base_of(node) is not None else found
    return found


@pytest.mark.parametrize("seeds", [range(100), range(100, 200)])
def test_a_layout_gives_the_elements_of_its_views(seeds):
    x = torch.arange(48).view(SHAPES[0])
    for seed in seeds:
        assert torch.equal(elements(layout_of(chain(seed), x), 48), chain(seed)(x).flatten()), seed


def test_folding_two_dimensions_by_a_copy_changes_no_layout():
    x = torch.ones(2, 5, 4, 8)
    assert layout_of(lambda x: x.transpose(1, 2).flatten(0, 1).mT, x) == layout_of(lambda x: x.permute(0, 2, 3, 1), x)
