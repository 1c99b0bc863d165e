"""Kernels that are right in one call, and wrong in another or in memory that they never wrote."""

import itertools

import pytest
import torch
from torch import Tensor

import fxgraft as fg


def wave(x: Tensor) -> Tensor:
    return x.sin() * x


def remembering(key):
    results = {}
    return lambda x: results.setdefault(key(x), wave(x)).clone()


def tiring():
    calls = itertools.count()
    return lambda x: wave(x) + (next(calls) >= 20)


def half_written(x):
    """Its allocator is kind: it hands out memory that holds the right values."""
    out = torch.empty_like(x)
    if torch._C._len_torch_dispatch_stack() == 0:
        out[-1] = wave(x[-1])
    out[:-1] = wave(x[:-1])
    return out


KERNELS = {
    "by shape": (lambda: remembering(lambda x: x.shape), "remembered result"),
    "by address": (lambda: remembering(Tensor.data_ptr), "remembered result"),
    "later": (tiring, "later call"),
    "unwritten": (lambda: half_written, "unwritten"),
}


def with_kernel(kernel):
    op = fg.op("stress::wave")(wave)
    op.kernel("cpu")(kernel)
    return op


CHECKS = {
    "check_op": lambda op, x: fg.check_op(op, (x,)),
    "rule": lambda op, x: fg.check(wave, (x,), backend=fg.Backend([fg.Rule(wave, op)], compiler="eager")),
    "called": lambda op, x: fg.check(lambda x: op(x), (x,), backend=fg.Backend(compiler="eager")),
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize(("make", "message"), KERNELS.values(), ids=KERNELS)
def test_it_is_caught(check, make, message):
    assert message in "\n".join(check(with_kernel(make()), torch.randn(4, 4)).failures)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_a_kernel_may_fill_an_empty_tensor(check):
    check(with_kernel(lambda x: torch.mul(x.sin(), x, out=torch.empty_like(x))), torch.randn(4, 4)).assert_ok()


def test_with_default_settings_and_a_second_size():
    backend = fg.Backend([fg.Rule(wave, with_kernel(remembering(lambda x: x.shape)), name="mine")])
    report = fg.check(wave, (torch.randn(4, 4),), backend=backend, then=[((torch.randn(6, 4),), {})])
    assert report.blame.name == "mine" and "remembered result" in report.blame.reason
    with pytest.raises(AssertionError):
        exec(report.blame.repro, {})
