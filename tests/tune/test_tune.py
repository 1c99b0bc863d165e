"""The clock is replaced by one that the kernels set, so no test depends on the machine's speed."""

import itertools

import pytest
import torch
from watching import Watch

import fxgraft as fg
from fxgraft.tune import autotuner, first_call


class Choices(Watch):
    def __init__(self):
        super().__init__()
        self.chosen = {}

    def tuned(self, choice):
        self.chosen[choice.site] = choice.kernel


class Clock:
    def __init__(self):
        self.ran, self.trials = [], 0

    def taking(self, seconds, name, function):
        def kernel(*args, **kwargs):
            self.ran.append(name)
            self.last = seconds(*args) if callable(seconds) else seconds
            return function(*args, **kwargs)

        return kernel

    def timed(self, call, gpus=()):
        self.trials += 1
        call()
        return self.last


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(autotuner, "_measured", {})
    monkeypatch.setattr(first_call, "timed", clock.timed)
    return clock


def compiled(function, dynamic=False, passes=(), **options):
    watch = Choices()
    backend = fg.Backend(passes, **{"compiler": "eager", "cache": False, **options}).replace(observer=watch)
    return torch.no_grad()(torch.compile(function, backend=backend, dynamic=dynamic)), watch


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("tune", [True, False])
def test_a_users_op_runs_its_fastest_kernel_and_writes_once(clock, compiler, tune):
    @fg.op("tuned::bump_", mutates=["x"])
    def bump_(x: torch.Tensor) -> None:
        x.add_(1)

    bump_.kernel("cpu", name="quick")(clock.taking(1, "quick", bump_.reference))
    bump_.kernel("cpu", name="refused", when=lambda x: False)(clock.taking(0.1, "refused", bump_.reference))
    bump_.kernel("cpu", name="latest")(clock.taking(5, "latest", bump_.reference))
    fast, watch = compiled(lambda x: bump_(x), compiler=compiler, tune=tune)
    x = torch.zeros(3)
    fast(x)
    clock.ran, clock.trials = [], 0
    fast(x)
    assert x.tolist() == [2, 2, 2]
    assert (set(clock.ran), clock.trials) == ({"quick" if tune else "latest"}, 0)
    assert list(watch.chosen.values()) == ["quick"] * tune


def remembering():
    results = {}
    return lambda x: results.setdefault(x.shape, x.sin()).clone()


def tiring():
    calls = itertools.count()
    return lambda x: x.sin() + (next(calls) > 2)


def half_written(x):
    out = torch.empty_like(x)
    out[:-1] = x[:-1].sin()
    return out


WRONG = {
    "other": lambda: lambda x: x.sin() * 1.001,
    "remembered": remembering,
    "later": tiring,
    "unwritten": lambda: half_written,
    "raises": lambda: lambda x: x.no_such_method(),
}


def sine_with(clock, **kernels):
    @fg.op("tuned::sine")
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    for name, (seconds, function) in kernels.items():
        sine.kernel("cpu", name=name)(clock.taking(seconds, name, function))
    return sine


@pytest.mark.parametrize("order", [["wrong", "right"], ["right", "wrong"]], ids=["rival", "latest"])
@pytest.mark.parametrize("make", WRONG.values(), ids=WRONG)
def test_a_fast_wrong_kernel_is_not_picked(clock, make, order):
    kernels = {"wrong": (0.001, make()), "right": (0.005, torch.sin)}
    sine = sine_with(clock, **{name: kernels[name] for name in order})
    fast, watch = compiled(lambda x: sine(x))
    for x in torch.randn(2, 8):
        torch.testing.assert_close(fast(x), x.sin())
    assert list(watch.chosen.values()) == ["right"]


def test_a_winner_is_not_trusted_with_another_size(clock):
    sine = sine_with(clock, tiled=(1, lambda x: x.sin() * (len(x) % 4 == 0)), plain=(5, torch.sin))
    fast = fg.compile(lambda x: sine(x) + 1)
    for size, kernel in (8, "tiled"), (12, "tiled"), (13, "plain"):
        x = torch.randn(size)
        torch.testing.assert_close(fast(x), x.sin() + 1)
        assert clock.ran[-1] == kernel


def test_a_first_call_on_zeros_hides_no_wrong_kernel(clock):
    sine = sine_with(clock, wrong=(1, torch.tanh), right=(5, torch.sin))
    fast, _ = compiled(lambda x: sine(x))
    for x in torch.zeros(8), torch.randn(8):
        torch.testing.assert_close(fast(x), x.sin())


def test_with_no_right_kernel_the_latest_runs_as_in_eager(clock):
    sine = sine_with(clock, first=(1, torch.cos), latest=(5, torch.tanh))
    x = torch.randn(8)
    assert torch.equal(compiled(lambda x: sine(x))[0](x), sine(x))
