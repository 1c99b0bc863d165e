import gc

import pytest
import torch
from torch import Tensor

import fxgraft as fg


def double(x: Tensor) -> Tensor:
    return x * 2


def repeat(x: Tensor) -> Tensor:
    return x.repeat(2)


def scale(x: Tensor, by: float = 3.0) -> Tensor:
    return x * by


def packet(name):
    return getattr(torch.ops.test_ops, name.partition("::")[2])


@pytest.mark.parametrize("body", [repeat, scale])
def test_old_handles_run_the_new_op(name, body):
    op, x = fg.op(name)(double), torch.ones(2)
    op.kernel("cpu")(lambda x: x * 2)
    handles = [op, op.overload, packet(name)]
    handles += [
        torch.compile(lambda x, each=each: each(x) + 0, backend="aot_eager", fullgraph=True) for each in handles
    ]
    assert all(each(x).tolist() == [2, 2] for each in handles)
    new = fg.op(name)(body)
    gc.collect()
    assert new.kernels == ()
    for each in [new, packet(name), *handles]:
        assert torch.equal(each(x), body(x))


def test_a_twin_of_the_old_op_raises(name):
    op = fg.op(name)(double)
    op.kernel("cpu")(double)
    twin = op.pinned(op.kernels[0])
    fg.op(name)(repeat)
    with pytest.raises(RuntimeError, match="no longer registered"):
        twin(torch.ones(1))


def test_inductor_s_caches_do_not_serve_the_old_op(name):
    x = torch.ones(2, requires_grad=True)
    tag = getattr(getattr(torch.compiler, "config", None), "cache_key_tag", None)

    def triple(x: Tensor) -> Tensor:
        return x * 3

    compiled = torch.compile(lambda x: (y := op(x), y.shape), fullgraph=True)
    for body in (double, triple, repeat):
        op = fg.op(name)(body)
        result, shape = compiled(x)
        assert torch.equal(result, body(x)) and shape == result.shape
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], torch.autograd.grad(body(x).sum(), x)[0])
    assert getattr(getattr(torch.compiler, "config", None), "cache_key_tag", None) == tag
