"""Gradients of a model that runs under autocast, and switches it off for a part."""

import torch

import fxgraft as fg


class Island(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.exact, self.rounded = torch.nn.Linear(64, 64), torch.nn.Linear(64, 8)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            exact = self.exact(x).sin()
        return exact, self.rounded(x)


def gradients(function, model, x):
    with torch.autocast("cpu", torch.bfloat16):
        results = function(x)
    return torch.autograd.grad(sum(result.sum() for result in results), list(model.parameters()))


def test_a_float32_island_has_float32_gradients():
    fast = fg.compile(model := Island())
    for rows in 4, 6:
        x = torch.randn(rows, 64)
        torch.testing.assert_close(gradients(fast, model, x), gradients(model, model, x))
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


def test_a_check_runs_the_backward_pass_outside_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        fg.check(Island(), (torch.randn(4, 64),), backend=fg.Backend(compiler="eager"), grad=True).assert_ok()
