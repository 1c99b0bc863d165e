"""What looks like a fault and is none: uninitialized memory, a flipped choice, and a lack of memory."""

import itertools

import pytest
import torch
from testing.small_model import check
from torch import Tensor, nn

import fxgraft as fg
from fxgraft.testing.calls.state import State
from fxgraft.testing.trials.trial import Trial
from fxgraft.testing.values import tensors
from fxgraft.testing.values.tolerance import Tolerance

aten = torch.ops.aten


class Cached(nn.Module):
    def forward(self, x):
        self.cache = torch.empty(64, 64)
        self.cache[: len(x), :4] = x.sin()
        return self.cache[: len(x), :4] * 2


def test_a_partly_filled_empty_tensor_with_default_settings():
    fg.check(Cached(), (torch.randn(2, 4),), then=[((torch.randn(3, 4),), {})]).assert_ok()


@pytest.mark.parametrize("is_right", [True, False])
def test_only_the_uninitialized_elements_are_left_out(is_right):
    def spoil(graph):
        node = fg.graph.find(graph, "aten::empty")
        node.target, node.args, node.kwargs = aten.full.default, (node.args[0], 1e4), {}

    def program(x):
        out = torch.empty(8)
        out[:4] = x.sin()
        return out

    def compiler(module, inputs):
        return lambda x: [module(x)[0] + (not is_right) * torch.eye(8)[1]]

    report = fg.check(program, (torch.randn(4),), backend=fg.Backend([spoil], compiler=compiler))
    assert report.ok == is_right
    assert "uninitialized" in report.notes[0]
    assert is_right or report.blame.name == "compiler"


def total(a: Tensor, b: Tensor) -> Tensor:
    return a + b + b


def route(a, b, experts):
    """The sum is 1, or the next float above it, and that decides which of two far rows is taken."""
    return experts[torch.stack([a, total(a, b)]).argmax(0)] * 2


ROUTED = torch.ones(8), torch.full((8,), 2.0**-24), torch.eye(2)


@pytest.mark.parametrize(("error", "is_right"), [(0, True), (1e-3, False)])
def test_a_kernel_whose_rounding_flips_a_choice(error, is_right):
    @fg.op("alarms::total", device="cpu")
    def regrouped(a: Tensor, b: Tensor) -> Tensor:
        assert a.dtype == torch.float32
        return a + 2 * b + error

    report = check(route, ROUTED, fg.Rule(total, regrouped))
    assert report.ok == is_right
    assert ("rounds otherwise" in "".join(report.notes)) == is_right


@pytest.mark.parametrize("is_right", [True, False])
def test_a_compiler_whose_rounding_flips_a_choice(is_right):
    def compiler(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=aten.add.Tensor)[1:]:
            a, b = node.args[0].args
            node.args, node.kwargs = (a, b), {"alpha": 2}
        for node in () if is_right else module.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, 3)
        module.recompile()
        return module

    report = fg.check(route, ROUTED, backend=fg.Backend((), compiler=compiler))
    assert report.ok == is_right
    assert is_right or report.blame.name == "compiler"


def cancelling(x: Tensor) -> Tensor:
    return (x + 1e4) - 1e4


def test_no_memory_for_float64_blames_nothing(monkeypatch):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    rule, args = fg.Rule(cancelling, lambda x: x + 0, name="exact"), (torch.randn(64),)
    check(cancelling, args, rule).assert_ok()
    monkeypatch.setattr("fxgraft.testing.values.float64.Widened.__torch_dispatch__", no_memory)
    report = check(cancelling, args, rule)
    assert report.blame is None
    assert len(report.failures) == 1 and "ran out of memory" in report.failures[0]


def test_without_memory_for_float64_the_dtype_may_settle_it():
    def no_memory():
        raise torch.OutOfMemoryError("CUDA out of memory")

    tolerance, x = Tolerance(), torch.randn(64)
    assert tolerance.judge("x", x * (1 + 1e-5), x, no_memory).fault is None
    assert "out of memory" in tolerance.notes[0]


def test_the_copy_of_the_weights_is_asked_for_on_the_host():
    class Copies(torch.overrides.TorchFunctionMode):
        on_host = on_device = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is Tensor.clone:
                self.on_device += args[0].nbytes
            elif function is Tensor.to and args[1] == "cpu":
                self.on_host += args[0].nbytes
            return function(*args, **(kwargs or {}))

    model = nn.Linear(32, 32, bias=False)
    with Copies() as copies:
        State({"model": model})
    assert (copies.on_host, copies.on_device) == (model.weight.nbytes, 0)


def test_a_trial_keeps_no_copy_of_a_weight_that_was_only_read():
    weight, state = torch.randn(4), torch.zeros(4)
    module = torch.fx.symbolic_trace(lambda weight, state: state + weight)
    _, *afterwards = Trial(module, module, [weight, state]).run(lambda weight, state: [state.add_(weight) * 2])
    assert afterwards[0] is weight
    assert tensors.storage_key(afterwards[1]) != tensors.storage_key(state) and torch.equal(afterwards[1], weight)


def test_a_check_in_bfloat16_needs_little_memory_beside_the_weights_and_their_copy_on_the_host():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(24))).bfloat16()
    rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: (x * 3) @ weight.T / 3)
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        report = check(model, (torch.randn(2, 256).bfloat16(),), rule)
    report.assert_ok()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    weights = sum(weight.nbytes for weight in model.parameters())
    assert 4 * model[0].weight.nbytes in changes, "the float64 run was needed"
    assert weights < max(itertools.accumulate(changes)) < 1.5 * weights
