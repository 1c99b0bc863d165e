"""A call that draws random numbers is never merged, reordered, dropped, or recomputed with other numbers."""

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fxgraft as fg


def add_noise(x: Tensor) -> Tensor:
    return x + torch.randn_like(x)


traced = fg.op("rng::traced")(add_noise)
tagged = fg.op("rng::tagged", tags=torch.Tag.nondeterministic_seeded)(add_noise)
opaque = fg.op("rng::opaque", fake=lambda x: torch.empty_like(x))(add_noise)
foreign = torch.library.custom_op("rng::foreign", mutates_args=())(add_noise)
foreign.register_fake(lambda x: torch.empty_like(x))


@fg.op("rng::nested")
def nested(x: Tensor) -> Tensor:
    return traced(x)


@fg.op("rng::fill_", mutates="x")
def fill_(x: Tensor) -> None:
    x.normal_()


def written(x):
    fill_(y := torch.empty_like(x))
    return y


def drop_path(x):
    return x.new_empty(x.shape[0], 1).bernoulli_(0.5).div_(0.5)


def uniform(x):
    return torch.empty_like(x).uniform_()


DRAWS = [traced, tagged, opaque, foreign, nested, written, drop_path, uniform, torch.rand_like]
IDS = ["traced", "tagged", "opaque", "foreign", "nested", "written", "drop_path", "uniform", "rand_like"]


def step(program, rows):
    """The result, the gradient, and the number that the generator gives next."""
    x = torch.ones(rows, 4, requires_grad=True)
    torch.manual_seed(1)
    result = program(x)
    result.sum().backward()
    return result, x.grad, torch.rand(())


@pytest.mark.parametrize("draw", DRAWS, ids=IDS)
def test_a_training_step_draws_as_eager_does(draw):
    def block(x):
        return (x * draw(x.detach())).sin()

    def program(x):
        twins = draw(x.detach()) - draw(x.detach())
        if draw in DRAWS[:5]:
            draw(x.detach()).sum()
        return checkpoint(block, x * twins, use_reentrant=False)

    torch.testing.assert_close(step(fg.compile(program, fg.Backend(compiler="eager")), 8), step(program, 8))


def test_default_settings_keep_the_order_and_number_of_an_ops_draws():
    def program(x):
        early = x.sin()
        first, _, last = traced(x.detach()), opaque(x.detach()), traced(x.detach())
        return (early + last) * first * checkpoint(lambda x: x * foreign(x.detach()), x, use_reentrant=False)

    fast = fg.compile(program)
    for rows in 3, 5:
        torch.testing.assert_close(step(fast, rows), step(program, rows))


def test_default_settings_give_a_checkpoint_the_same_numbers_twice():
    fast = fg.compile(lambda x: checkpoint(lambda x: x * torch.rand_like(x) * drop_path(x), x, use_reentrant=False))
    for rows in 16, 24:
        result, gradient, _ = step(fast, rows)
        assert result.any()
        torch.testing.assert_close(gradient, result)


def test_a_checkpoint_still_recomputes_an_op_that_draws_nothing():
    @fg.op("rng::attend")
    def attend(x: Tensor) -> Tensor:
        return torch.nn.functional.dropout(torch.nn.functional.scaled_dot_product_attention(x, x, x), training=False)

    def program(x):
        return checkpoint(lambda x: attend(x).sin(), x, use_reentrant=False)

    report = fg.check(program, (torch.randn(1, 2, 3, 4),), backend=fg.Backend(compiler="eager"), grad=True)
    report.assert_ok()
    assert fg.graph.find(report.graphs[1].final, attend)
