"""Warm starts for a model with graph breaks: each of its frames is stored apart."""

import gc
import types
import weakref

import pytest
import torch
from processes import cold_then_warm
from torch import nn
from torch._dynamo.utils import counters

import fxgraft as fg
from fxgraft.capture.guards.descriptions import Descriptions

SHIFT = 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 4), 2

    def forward(self, x, log):
        h = self.linear(x).sin()
        rows = h[1:]
        log.append(len(log))
        scale = lambda y: y * self.gain + h  # noqa: E731
        with torch.autocast("cpu", enabled=False):
            if x.sum() > 0:
                h = h + rows.sum(0)
            torch._dynamo.graph_break()
            return scale(h) + SHIFT


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x, log):
        for layer in self.layers:
            x = layer(x.abs() * x[0, 0].sign(), log)
        return x


@pytest.fixture
def start(tmp_path):
    """Return what runs a model as a new process would, and gives the starts and how many graphs were captured."""

    def start(model, *inputs, compiler="eager"):
        torch.compiler.reset()
        fast, before = fg.compile(model, fg.Backend((), compiler=compiler, cache=tmp_path)), graphs()
        for x in inputs:
            seen = []
            for side in fast, model:
                result = side(x, log := [])
                grads = torch.autograd.grad(result.sum(), list(model.parameters())) if result.requires_grad else ()
                seen.append((result, log, grads))
            torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)
        return fg.starts(fast), graphs() - before

    return start


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("grad", [False, True])
def test_no_frame_is_captured_again(start, grad):
    x = torch.ones(3, 4)
    with torch.set_grad_enabled(grad):
        (cold,), captured = start(Model().apply(positive), x, x)
        assert (cold.warm, cold.not_stored, captured > 2) == (False, None, True)
        (warm,), captured = start(Model().apply(positive), x, x)
    assert (warm.warm, captured) == (True, 0), warm.outcome
    assert {found.where for found in warm.graph_breaks} == {found.where for found in cold.graph_breaks} != set()


def positive(module):
    if isinstance(module, nn.Linear):
        nn.init.uniform_(module.weight, 0, 0.01)
        nn.init.uniform_(module.bias, 0, 0.01)


@torch.no_grad()
def test_a_branch_or_a_size_that_is_new_is_captured_and_stored(start):
    model, inputs = Model().apply(positive), [torch.ones(3, 4), -torch.ones(3, 4), torch.ones(5, 4), torch.ones(6, 4)]
    start(model, inputs[0])
    starts, _ = start(model, *inputs)
    assert [(how.warm, how.not_stored) for how in starts] == [(True, None)] + [(False, None)] * 3
    assert "in forward (" in starts[1].outcome
    assert start(model, *inputs)[1] == 0


@torch.no_grad()
@pytest.mark.parametrize("change", ["attribute", "global", "code"])
def test_a_change_that_only_a_later_frame_reads(start, monkeypatch, change):
    model, x = Model().apply(positive), torch.ones(3, 4)
    start(model, x)
    if change == "attribute":
        model.layers[1].gain = 3
    elif change == "global":
        monkeypatch.setitem(globals(), "SHIFT", 2)
    else:
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight * 3)
    assert not start(model, x)[0][0].warm


def test_the_globals_that_dynamo_adds_to_a_module_are_no_change():
    module, describe = types.ModuleType("plain"), Descriptions()
    before = describe(module)
    vars(module).update({"__resume_at_4_2": 0, f"_{id(module)}_c22": 0})
    assert describe(module) == before
    module.flag = True
    assert describe(module) != before


@torch.no_grad()
def test_equal_layers_for_which_a_rule_chooses_differently(tmp_path):
    model, x, results = Model().apply(positive), torch.ones(3, 4), []
    rule = fg.Rule(lambda x: x.sin(), lambda x: x.cos(), skip=["layers.1"])
    for cache in (False, tmp_path, tmp_path):
        torch.compiler.reset()
        results.append(fg.compile(model, fg.Backend([rule], compiler="eager", cache=cache))(x, log=Silent()))
    torch.testing.assert_close(results[1:], results[:1] * 2)


class Silent:
    def __len__(self):
        return 0

    def append(self, item):
        pass


def writing(x, other):
    torch._dynamo.graph_break()
    return x.mul_(2) + other


def test_inputs_of_a_later_frame_that_come_to_share_storage(tmp_path):
    for warm in (False, True):
        torch.compiler.reset()
        fast, x = fg.compile(writing, fg.Backend(cache=tmp_path)), torch.ones(4)
        assert fast(torch.ones(4), torch.ones(4)).tolist() == [3] * 4
        assert fg.starts(fast)[0].warm == warm
        assert fast(x, x.view(4)).tolist() == [4] * 4
        assert fast(torch.ones(6), torch.ones(6)).tolist() == [3] * 6


def test_a_function_that_dynamo_is_to_leave_alone(tmp_path):
    seen = []

    @torch.compiler.disable(recursive=False)
    def eager(x):
        seen.append(torch.compiler.is_dynamo_compiling())
        return x + 1

    fg.compile(lambda x: eager(x * 2), fg.Backend(compiler="eager", cache=tmp_path))(torch.ones(2))
    assert seen == [False]


@torch.no_grad()
def test_a_warm_start_keeps_no_model_alive(start):
    for _ in range(2):
        start(model := Model().apply(positive), torch.ones(3, 4))
    reference = weakref.ref(model.layers[0].linear.weight)
    del model
    gc.collect()
    assert reference() is None


SCRIPT = """
import torch, fxgraft as fg

class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.sin() if y.abs().sum() > 0 else y

fast = fg.compile(model := Model(3, 3), fg.Backend(compiler="eager"), dynamic=True)
for x in torch.randn(4, 3), torch.randn(5, 3):
    torch.testing.assert_close(*(torch.autograd.grad(side(x).sum(), model.weight) for side in (fast, model)))
print([start.warm for start in fg.starts(fast)])
"""


def test_training_over_a_break_in_a_second_process(tmp_path):
    assert cold_then_warm(tmp_path, SCRIPT) == ["[False]", "[True]"]
