"""An op's optional written arguments may be left out."""

import pytest
import torch
from torch import Tensor

import fxgraft as fg


def count(x: Tensor, hits: Tensor | None = None) -> Tensor:
    if hits is not None:
        hits.add_(1)
    return x * 2


def count_by_keyword(x: Tensor, *, hits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return count(x, hits), x + 1


def count_all(x: Tensor, hits: list[Tensor] | None = None) -> Tensor:
    for tensor in hits or ():
        tensor.add_(1)
    return x * 2


def only_count(x: Tensor, hits: Tensor | None = None) -> None:
    count(x, hits)


plain, keyword, listed, silent = (
    fg.op(f"left_out::{body.__name__}", mutates="hits")(body)
    for body in (count, count_by_keyword, count_all, only_count)
)


@torch.library.custom_op("left_out::foreign", mutates_args=["hits"])
def foreign(x: Tensor, hits: Tensor | None) -> Tensor:  # With a default, torch 2.11 fails even in eager.
    return count(x, hits)


foreign.register_fake(lambda x, hits: torch.empty_like(x))


def program(x, hits):
    silent(x)
    left_out = plain(x) + plain(x, None) + sum(keyword(x)) + listed(x) + listed(x, []) + foreign(x, None)
    return left_out + plain(x, hits) + keyword(x, hits=hits)[0] + listed(x, [hits]) + foreign(x, hits)


@pytest.mark.parametrize("backend", [None, fg.Backend(compiler="eager")], ids=["default", "eager"])
def test_calls_with_and_without_them(backend):
    fast = fg.compile(program, backend)
    for size in 3, 5:
        x, ours, eagers = torch.randn(size), torch.zeros(2), torch.zeros(2)
        torch.testing.assert_close((fast(x, ours), ours), (program(x, eagers), eagers))


def test_gradients_of_a_call_without_them():
    x = torch.randn(3, requires_grad=True)
    fg.compile(lambda x: plain(x).sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
