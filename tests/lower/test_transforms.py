"""An op under the transforms of `torch.func` and forward mode, compiled."""

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad

import fxgraft as fg


def wave(x: Tensor, scale: float = 2.0) -> Tensor:
    return x.sin() * scale


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * 3))).tangent


TRANSFORMS = {
    "jvp": lambda function, x: func.jvp(function, (x,), (x * 3,)),
    "dual": dual,
    "vmap": lambda function, x: func.vmap(function)(x),
    "grad": lambda function, x: func.grad(lambda x: function(x).sum())(x),
    "vmap of grad": lambda function, x: func.vmap(func.grad(lambda x: function(x).sum()))(x),
    "jacfwd": lambda function, x: func.jacfwd(function)(x),
    "jacrev": lambda function, x: func.jacrev(function)(x),
    "hessian": lambda function, x: func.hessian(lambda x: function(x).sum())(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("backend", ["eager", fg.Backend(compiler="eager")], ids=["captured", "lowered"])
def test_a_transform_sees_through_the_op(transform, backend):
    op, x = fg.op("transforms::wave")(wave), torch.randn(2, 3)
    fast = torch.compile(lambda x: transform(lambda x: op(x), x), backend=backend, fullgraph=True)
    torch.testing.assert_close(fast(x), transform(wave, x))


def test_jvp_with_default_settings():
    op = fg.op("transforms::default")(wave)
    fast = fg.compile(lambda x: func.jvp(op, (x,), (x * 3,)))
    for size in 3, 5:
        x = torch.randn(size)
        torch.testing.assert_close(fast(x), TRANSFORMS["jvp"](wave, x))


def test_vmap_runs_the_body_where_it_cannot_loop_and_a_registered_rule_comes_first():
    @fg.op("transforms::gather_", mutates="total")
    def gather_(parts: list[Tensor], total: Tensor) -> None:
        total.add_(sum(parts))

    def program(x):
        gather_([x, x.sin()], total := x * 2)
        return total

    x = torch.randn(2, 3)
    fast = fg.compile(lambda x: func.vmap(program)(x), fg.Backend(compiler="eager"))
    torch.testing.assert_close((func.vmap(program)(x), fast(x)), (x * 3 + x.sin(),) * 2)
    torch.library.register_vmap(gather_.overload, lambda info, dims, parts, total: (None, None))
    torch.testing.assert_close(func.vmap(program)(x), x * 2)
