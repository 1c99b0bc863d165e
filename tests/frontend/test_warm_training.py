"""Warm starts for calls that need gradients."""

import copy
import functools

import pytest
import tiny
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxgraft as fg


@pytest.fixture
def compiled(tmp_path):
    def compiled(model, dynamic=None, passes=(), compiler="eager"):
        torch.compiler.reset()
        return fg.compile(model, fg.Backend(passes, compiler=compiler, cache=tmp_path), dynamic=dynamic)

    return compiled


def step(model, *args):
    """Return all that a forward and a backward pass give. The last output gets no gradient."""
    args = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    torch.manual_seed(1)
    results = model(*args)
    results = results if isinstance(results, tuple) else (results, results)
    sum((result.t() if result.dim() == 2 else result).sin().sum() for result in results[:-1]).backward()
    grads = [value.grad for value in (*args, *model.parameters())]
    model.zero_grad()
    return results, [result.requires_grad for result in results], grads, list(model.buffers())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.frozen = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6).requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        h = self.frozen(self.norm(self.linear(x)))
        y = checkpoint(lambda h: torch.dropout(h, 0.5, True).tanh(), h, use_reentrant=False)
        wide = y * 2
        return y, y[1:], wide[:, :2], wide.t(), x, x[0], y.argmax(), y.detach(), h.exp()


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_views_and_buffers_are_eagers(compiled, dynamic):
    for warm in (False, True):
        eager = copy.deepcopy(model := Mixed())
        fast = compiled(model, dynamic)
        for rows in (5, 5 + dynamic * 2):
            x = torch.randn(rows, 4)
            torch.testing.assert_close(got := step(fast, x), step(eager, x))
            assert got[0][1].data_ptr() == got[0][0][1].data_ptr()
        assert [(start.warm, start.not_stored) for start in fg.starts(fast)] == [(warm, None)]


def test_the_default_compiler_at_two_sizes(tmp_path):
    model = tiny.Transformer(1, fused=True)
    for warm in (False, True):
        fast = fg.compile(model, fg.Backend(cache=tmp_path), dynamic={"ids": {1: fg.Dim("tokens", 2, 9)}})
        for args in tiny.ids(), tiny.ids(5):
            torch.testing.assert_close(step(fast, *args), step(model, *args), atol=1e-4, rtol=1e-4)
        assert [start.warm for start in fg.starts(fast)] == [warm]


def test_a_capture_is_stored_once_its_backward_pass_has_run(compiled):
    model, x = nn.Linear(2, 2), torch.ones(2)
    result = (fast := compiled(model))(x)
    assert "backward pass has not run" in fg.starts(fast)[0].not_stored
    result.sum().backward()
    assert fg.starts(fast)[0].not_stored is None
    assert fg.check(model, (x,), backend=fg.Backend((), compiler="eager"), grad=True).ok


def test_autograd_is_as_strict_as_after_a_capture(compiled):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(3, 2, requires_grad=True)
    step(compiled(model), x)
    result = (fast := compiled(model))(x).sum()
    assert fg.starts(fast)[0].warm
    (first,) = torch.autograd.grad(result, x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(result, x, retain_graph=True)[0], first)
    with pytest.raises(RuntimeError, match="double backward"):
        first.sum().backward()
    with torch.no_grad():
        model[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def by_function(factor):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * factor)

    return lambda x: Doubled.apply(x)


def by_custom_op(factor):
    @torch.library.custom_op("warm_training::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda ctx, grad: grad * factor)
    return lambda x: torch.ops.warm_training.doubled(x)


def by_body(factor):
    @fg.op("warm_training::scaled")
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * factor

    return lambda x: scaled(x)


@pytest.mark.parametrize("make", [by_function, by_custom_op, by_body])
def test_another_backward_is_a_miss(compiled, make):
    for factor, warm in [(2, False), (2, True), (3, False)]:
        fast, x = compiled(model := Calling(make(factor))), torch.randn(3)
        torch.testing.assert_close(step(fast, x), step(model, x))
        assert fg.starts(fast)[0].warm == warm, fg.starts(fast)[0]


def test_what_tracing_runs_unseen_is_not_stored(compiled):
    library = torch.library.Library("warm_training", "FRAGMENT")
    library.define("hidden(Tensor x) -> Tensor")
    library.impl("hidden", torch.clone, "CompositeExplicitAutograd")
    torch.library.register_autograd("warm_training::hidden", lambda ctx, grad: grad, lib=library)
    policy = functools.partial(create_selective_checkpoint_contexts, [])
    programs = {
        "a backward that torch does not show": lambda x: torch.ops.warm_training.hidden(x),
        "context_fn": lambda x: checkpoint(torch.sin, x, use_reentrant=False, context_fn=policy),
    }
    for reason, program in programs.items():
        step(fast := compiled(Calling(program)), torch.ones(2))
        assert reason in fg.starts(fast)[0].not_stored
