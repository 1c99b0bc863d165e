import pytest
import torch
import torch.nn.functional as F
from watching import agrees, tensors

import fxgraft as fg


@fg.op("products::linear")
def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, weight, bias)


@pytest.mark.parametrize(
    ("program", "has_bias"),
    [
        (lambda x, w, b: F.linear(x, w, b), True),
        (lambda x, w, b: F.linear(x, w), False),
        (lambda x, w, b: x + F.linear(x, w), False),
        (lambda x, w, b: x @ w.t() + b, True),
        (lambda x, w, b: F.linear(x.transpose(0, 1), w, b), True),
        (lambda x, w, b: torch.addmm(b, x.view(-1, 6), w).view(2, 3, 6), True),
        (lambda x, w, b: F.linear(x[0], w, b), True),
        (lambda x, w, b: F.linear(x[0, 0], w, b), True),
        (lambda x, w, b: (x @ w) @ x.mT, False),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_linear(program, has_bias, trained):
    watch = agrees(
        program, tensors((2, 3, 6), (6, 6), (6,), requires_grad=trained), passes=[fg.Rule(fg.patterns.linear, linear)]
    )
    (call,) = watch.calls(linear)
    assert (call.args[2] is not None) == has_bias
