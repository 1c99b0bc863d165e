"""The quick form of the guards, which takes over after a few calls, sees every change that the full one sees."""

import pytest
import torch
from torch import nn

import fxgraft as fg
from fxgraft.capture.guards import settled


@pytest.fixture(autouse=True)
def _settle_soon(monkeypatch):
    monkeypatch.setattr(settled, "_PATIENCE", 2)


class Options:
    def __init__(self):
        self.gain, self.table = 2.0, {"shift": 1.0}


class OtherOptions(Options):
    gain = property(lambda self: 5.0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.options = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Options()

    def forward(self, x, other):
        y = self.steps(x) * self.options.gain + self.options.table.get("shift", 0) + self.options.table.get("more", 0)
        return y.sin() + other[: len(x)] if len(other) > len(x) else y


CHANGES = {
    "attribute": lambda model: setattr(model.options, "gain", 3.0),
    "class": lambda model: setattr(model.options, "__class__", OtherOptions),
    "item": lambda model: model.options.table.update(shift=4.0),
    "new key": lambda model: model.options.table.update(more=4.0),
    "module": lambda model: model.steps.__setitem__(1, nn.ReLU()),
    "module's class": lambda model: setattr(model.steps[1], "__class__", nn.Sigmoid),
    "order": lambda model: model.steps._modules.update({"0": model.steps._modules.pop("0")}),
    "attributes": lambda model: setattr(model.options, "__dict__", {"gain": 7.0, "table": {"shift": 1.0}}),
    "equal table": lambda model: setattr(model.options, "table", {"shift": 1.0}),
    "forward": lambda model: setattr(model.steps[1], "forward", torch.cos),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_many_calls_is_seen(change, tmp_path):
    model = Model()
    fast = fg.compile(model, fg.Backend(compiler="eager", cache=tmp_path), dynamic=True)
    with torch.no_grad():
        for call, rows in enumerate([5, 6, 7, 8, 9, 2, 7, 7, 7]):
            if call == 7:
                change(model)
            elif call == 8:
                model.options.table["shift"] = 9.0
            args = torch.randn(3, 4), torch.randn(rows, 4)
            torch.testing.assert_close(fast(*args), model(*args))


def test_an_attribute_that_comes_and_goes_costs_one_full_check(tmp_path, monkeypatch):
    model, args, answers = Model(), (torch.randn(3, 4), torch.randn(5, 4)), []
    fast = fg.compile(model, fg.Backend(compiler="eager", cache=tmp_path))
    with torch.no_grad():
        for _ in range(4):
            fast(*args)
        is_unchanged = settled.Watch._has_same_kinds
        monkeypatch.setattr(settled.Watch, "_has_same_kinds", lambda self: answers.append(1) or is_unchanged(self))
        model.options.passing = 1
        del model.options.passing
        for _ in range(3):
            torch.testing.assert_close(fast(*args), model(*args))
    assert len(answers) == 3 + 1  # Each quick check asks, and so does the one renewal.


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.weight = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        self.count.add_(1)
        return x * self.weight


@pytest.mark.parametrize("compile", [fg.compile, torch.compile])
def test_a_weight_that_comes_to_share_a_written_one(compile):
    model, x = Counts(), torch.ones(3)
    fast = compile(model, backend=fg.Backend())
    with torch.no_grad():
        for _ in range(5):
            fast(x)
        model.weight.data = model.count.data
        assert fast(x).tolist() == [6, 6, 6]
