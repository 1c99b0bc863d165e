import pytest
import torch
import torch.nn.functional as F
from tiny import Transformer, ids
from torch import nn
from watching import agrees, barrier, store_, tensors

import fxgraft as fg


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_are_found_unmarked(dynamic):
    with torch.no_grad():
        watch = agrees(Transformer(layers=3), ids(), ids(9), passes=None, dynamic=dynamic)
    graphs = 1 if dynamic else 2
    assert (watch.graphs, watch.sites["rms_norm"]) == (graphs, 7 * graphs)
    assert len(watch.pieces) == 5 * graphs
    assert watch.unique == 3 * graphs


def test_no_site_is_lost_at_a_layers_edge():
    rule = fg.Rule(fg.patterns.add_rms_norm, lambda *args: tuple(map(barrier, fg.patterns.add_rms_norm(*args))))
    with torch.no_grad():
        watch = agrees(Transformer(layers=5), ids(), passes=[rule])
    assert watch.count == 10
    assert watch.unique <= 3


def test_forward_and_backward_are_both_shared():
    watch = agrees(Transformer(layers=6), ids(), passes=None)
    assert len(watch.pieces) >= 12
    assert watch.unique <= 8


def stack(width, depth):
    return [each for _ in range(depth) for each in (nn.Linear(width, width), nn.Tanh())]


def test_two_stacks():
    model = nn.Sequential(*stack(6, 5), nn.Linear(6, 8), *stack(8, 5))
    with torch.no_grad():
        watch = agrees(model, tensors((2, 6)))
    assert (len(watch.pieces), watch.unique) == (11, 3)


def test_what_a_compiler_would_fuse_is_not_cut():
    def program(x):
        for _ in range(30):
            x = x.sin() + 1
        return x

    assert len(agrees(program, tensors((3,))).pieces) == 1


@pytest.mark.parametrize(
    "steps",
    [
        [lambda x: x * 2, lambda x: x * 2.0000001],
        [lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)],
        [lambda x: x.int() + 2, lambda x: x.int() + 2.0],
        [lambda x: x * torch.tensor([1.0, 2.0]), lambda x: x * torch.tensor([1.0, 3.0])],
        [lambda x: x.sum(0), lambda x: x.sum(1)],
        [lambda x: x - x.t(), lambda x: x.t() - x],
    ],
)
def test_pieces_that_differ_are_not_shared(steps):
    watch = agrees(lambda x: [barrier(step(x)) for step in (*steps, steps[0])], tensors((2, 2)), split_at=[barrier])
    assert (len(watch.pieces), watch.unique) == (3, 2)


def test_strides_and_aliasing_tell_pieces_apart():
    def program(a, b, c):
        return [barrier(x.exp() * y) for x, y in ((a, b), (b, a), (a, a), (c, b))]

    assert agrees(program, (*tensors((4, 4), (4, 4)), torch.randn(4, 4).t()), split_at=[barrier]).unique == 3


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_sizes_are_equal_up_to_renaming(compiler):
    def program(a, b):
        return barrier(a.exp().sum(0) / a.shape[0]), barrier(b.exp().sum(0) / b.shape[0])

    watch = agrees(
        program, tensors((3,), (5,)), tensors((90,), (4,)), split_at=[barrier], dynamic=True, compiler=compiler
    )
    assert (watch.graphs, len(watch.pieces), watch.unique) == (1, 2, 1)


def test_a_guard_that_a_compiler_adds_holds_for_every_sharer():
    def compiler(module, inputs):
        small = bool(inputs[0].shape[0] < 8)

        def run(x, *sizes):
            assert (len(x) < 8) == small
            return module(x, *sizes)

        return run

    def program(a, b):
        return barrier(a.exp()), barrier(b.exp())

    agrees(program, tensors((3,), (5,)), tensors((3,), (50,)), split_at=[barrier], dynamic=True, compiler=compiler)
    agrees(program, tensors((3,), (50,)), split_at=[barrier], dynamic=True, compiler=compiler)


def test_layers_that_write_their_own_cache():
    def program(x, weights, caches):
        for weight, cache in zip(weights, caches, strict=True):
            x = F.linear(x, weight).tanh()
            x = x + store_(cache, x, torch.tensor([1]))
        return x

    watch = agrees(program, (torch.randn(1, 4), tensors(*[(4, 4)] * 6), tensors(*[(3, 4)] * 6)))
    assert (len(watch.pieces), watch.unique) == (6, 1)


def test_a_layer_is_lowered_once():
    traced = []

    @torch.library.custom_op("sharing::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    counted.register_fake(lambda x: traced.append(1) or torch.empty_like(x))

    def program(x, weights):
        for weight in weights:
            x = counted(x @ weight).tanh()
        return x

    agrees(program, (torch.randn(2, 4), tensors(*[(4, 4)] * 12)))
    assert len(traced) < 12 + 4  # Dynamo meets each layer.


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: (x @ w).t(),
        lambda x, w: x.add_(x @ w).tanh_(),
        lambda x, w: F.dropout(x @ w, 0.5),
        lambda x, w: w.mul_(0.5) @ x,
        lambda x, w: (x @ w).unsqueeze_(0).sum(0),
    ],
)
def test_layers_that_alias_write_or_draw(layer):
    def program(x, weights):
        states = [x]
        for weight in weights:
            states.append(layer(states[-1], weight))
        states[2].mul_(2)
        return states

    agrees(program, (torch.randn(4, 4), tensors(*[(4, 4)] * 4)), tolerance=1e-3)
