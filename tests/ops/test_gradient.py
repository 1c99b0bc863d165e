import numpy as np
import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad

import fxgraft as fg


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return lambda f: f if request.param == "eager" else torch.compile(f, backend="aot_eager", fullgraph=True)


def leaves(count):
    return [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def gradients(function, inputs):
    results = function(*inputs)
    return torch.autograd.grad(sum(each.square().sum() for each in results), inputs, materialize_grads=True)


def like_first(x, *rest):
    return torch.empty_like(x)


def sine(x: Tensor, weight: Tensor) -> Tensor:
    return x.sin() * weight


def test_the_kernel_runs_and_the_reference_gives_the_gradient(name, run):
    op, calls = fg.op(name)(sine), []
    op.kernel("cpu")(lambda x, w: calls.append(1) or torch.from_numpy(np.sin(x.numpy(force=True))) * w)
    inputs = leaves(2)
    for handle in (op, op.overload, op.overload.overloadpacket):
        found = gradients(run(lambda x, w, handle=handle: (handle(x, w), handle(x, x))), inputs)
        torch.testing.assert_close(found, gradients(lambda x, w: (sine(x, w), sine(x, x)), inputs))
    assert len(calls) == 6


def test_lists_keywords_integer_outputs_and_an_unused_input(name, run):
    def body(xs: list[Tensor], unused: Tensor, dim: int = 0, *, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        joined = torch.cat(xs, dim) + bias.sum()
        return joined, joined.argmax()

    op, inputs = fg.op(name)(body), leaves(4)
    found = gradients(run(lambda a, b, c, d: op([a, b], c, bias=d)), inputs)
    torch.testing.assert_close(found, gradients(lambda a, b, c, d: body([a, b], c, bias=d), inputs))


def test_writes_carry_gradients(name, run):
    def body(x: Tensor, total: Tensor, cache: Tensor) -> Tensor:
        total.mul_(x)
        cache.copy_(x)
        return total.sin()

    op = fg.op(name, mutates=["total", "cache"])(body)

    def program(call):
        def function(x, y):
            total, cache = y * 2, torch.zeros(5, dtype=x.dtype)
            return call(x, total, cache[1:4]), total, cache

        return function

    inputs = leaves(2)
    torch.testing.assert_close(run(program(op))(*inputs), program(body)(*inputs))
    torch.testing.assert_close(gradients(run(program(op)), inputs), gradients(program(body), inputs))


def test_inductor_keeps_the_old_value_of_a_written_input(name):
    def body(x: Tensor, state: Tensor) -> None:
        state.mul_(x)

    op, (x,) = fg.op(name, mutates="state")(body), leaves(1)
    state = torch.full_like(x, 3.0)
    torch.compile(lambda x, state: (op(x, state), state.sum())[1], fullgraph=True)(x, state).backward()
    torch.testing.assert_close((x.grad, state), (torch.full_like(x, 3.0), x * 3))


def test_second_derivatives_and_other_modes(name):
    op, (x, weight) = fg.op(name)(sine), leaves(2)
    assert torch.autograd.gradgradcheck(op, (x, weight))
    assert torch.autograd.gradcheck(op, (x, weight), check_forward_ad=True)
    torch.testing.assert_close(torch.func.grad(lambda x: op(x, weight).sum())(x), x.cos() * weight)
    op = fg.op(name, fake=like_first)(sine)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        op(forward_ad.make_dual(x.detach(), torch.ones_like(x)), weight.detach())


def opaque(x: Tensor, weight: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy(force=True) * weight.numpy(force=True))


def half_opaque(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.from_numpy(weight.numpy(force=True))


def noisy(x: Tensor, weight: Tensor) -> Tensor:
    return x * weight * torch.rand_like(x)


OUTSIDE = torch.ones(3, requires_grad=True)


def closed_over(x: Tensor, weight: Tensor) -> Tensor:
    return x * weight * OUTSIDE


@pytest.mark.parametrize("body", [opaque, half_opaque, noisy, closed_over])
def test_a_gradient_that_cannot_be_right_raises_in_the_backward(name, run, body):
    op = fg.op(name, fake=like_first)(body)
    result = run(lambda x, weight: op(x, weight) + x)(*leaves(2))
    with pytest.raises(RuntimeError, match=f"{name} has no gradient"):
        result.sum().backward()


def test_a_write_behind_autograd_s_back_raises(name, run):
    @fg.op(name, mutates="x")
    def double_(x: Tensor) -> None:
        x.numpy(force=True)[...] *= 2

    def function(x):
        y = x + 1
        double_(y)
        return y

    (x,) = leaves(1)
    result = run(function)(x)
    torch.testing.assert_close(result, (x + 1) * 2)
    with pytest.raises(RuntimeError, match="has no gradient"):
        result.sum().backward()


def test_activation_checkpointing(name, run):
    op, inputs = fg.op(name)(sine), leaves(2)
    found = gradients(
        run(lambda *xs: [torch.utils.checkpoint.checkpoint(lambda x, w: op(x, w), *xs, use_reentrant=False)]), inputs
    )
    torch.testing.assert_close(found, gradients(lambda *xs: [sine(*xs)], inputs))


def test_a_held_parameter_is_not_dropped_by_a_compiled_call():
    weight = torch.ones(3, requires_grad=True)

    @fg.op("gradient::holds", fake=lambda x: torch.empty_like(x))
    def holds(x: torch.Tensor) -> torch.Tensor:
        return x * weight

    fast = torch.compile(lambda x: holds(x) + weight, backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="uses weight, which requires a gradient"):
        fast(torch.ones(3))
    with torch.no_grad():
        assert fast(torch.ones(3)).tolist() == [2, 2, 2]
