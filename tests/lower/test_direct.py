"""A pure inference graph of repeated layers is lowered without AOTAutograd, and no other graph is."""

import operator

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fxgraft as fg
from fxgraft.graph.listing import Listing, input_names
from fxgraft.lower import direct, functional
from fxgraft.observer import Observer


class Model(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))
        self.head, self.count, self.ending = nn.Linear(4, 3, bias=False), nn.Buffer(torch.zeros(())), ending

    def forward(self, x):
        return self.ending(self, x, self.layers(x.sin()))


class Lowered(Observer):
    def captured(self, graph_module):
        self.inputs = input_names(graph_module.graph)
        return self

    def lowered(self, graph_module, joint):
        self.digest = Listing(graph_module, self.inputs).digest


def with_gradient(model, x, y):
    with torch.enable_grad():
        return (model.head(y),)


ENDINGS = {
    "a strided slice": (True, lambda model, x, y: (model.head(y[:, :2]),)),
    "a write of its own": (True, lambda model, x, y: (y.cos().mul_(torch.tensor([1.0, 2, 3, 4])), y)),
    "a size": (True, lambda model, x, y: (y.flatten(0, 1), x.shape[0] * 2, y.shape[0] * 2)),
    "an input": (True, lambda model, x, y: (y, x.to(x.device))),
    "a view of an input": (False, lambda model, x, y: (y, x[0])),
    "two views of a result": (False, lambda model, x, y: (y[0], y[:1])),
    "a write to an input": (False, lambda model, x, y: (y + x.mul_(2),)),
    "a write to a buffer": (False, lambda model, x, y: (y + model.count.add_(1),)),
    "a draw": (False, lambda model, x, y: (y + torch.rand_like(y),)),
    "a gradient": (False, with_gradient),
}


def run(function, model, rows):
    torch.manual_seed(rows)
    model.count.zero_()
    x = torch.randn(rows, 5, 4)
    results = function(x)
    tensors = [x, model.count.clone(), *filter(torch.is_tensor, results)]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return results, tensors, [(storages.index(at), t.requires_grad) for at, t in zip(storages, tensors, strict=True)]


@pytest.mark.parametrize("name", ENDINGS)
@torch.no_grad()
def test_only_a_pure_graph_goes_without_and_each_behaves_as_in_eager(name):
    is_pure, ending = ENDINGS[name]
    model, backend = Model(ending), fg.Backend(compiler="eager", tune=False, cache=False)
    fast = fg.compile(model, backend.replace(observer=(short := Lowered())), dynamic=True if is_pure else None)
    before = counters["aot_autograd"]["total"]
    for rows in (2, 3) if is_pure else (2,):
        torch.testing.assert_close(run(fast, model, rows), run(model, model, rows))
    assert (counters["aot_autograd"]["total"] == before) == is_pure
    if is_pure:
        run(
            fg.compile(model, backend.replace(observer=(long := Lowered())), dynamic=True, reuse_layers=False), model, 2
        )
        assert short.digest == long.digest


@torch.no_grad()
def test_a_size_that_varies_does_so_after_a_graph_break_too():
    model, graphs = Model(lambda model, x, y: y), []
    x = torch.randn(2, 5, 4)
    torch._dynamo.mark_dynamic(x, 0)
    first = fg.compile(model, fg.Backend(compiler="eager", tune=False, cache=False))
    later = torch.compile(lambda y: y + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    later(first(x))
    later(torch.randn(7, 5, 4))
    assert len(graphs) == 1


@torch.no_grad()
def test_arithmetic_on_sizes_does_not_set_the_first_layer_apart(monkeypatch):
    class Padded(nn.Linear):
        def forward(self, x):
            longer = torch.cat([super().forward(x), x[:1]]).tanh()
            return longer.view(longer.shape[0], 2, 2).flatten(1)[1:] + x

    counts, stitch = [], direct.stitch
    monkeypatch.setattr(direct, "stitch", lambda *args: counts.append(len(args[1])) or stitch(*args))
    model = nn.Sequential(*(Padded(4, 4) for _ in range(12)))
    fast = fg.compile(model, fg.Backend(compiler="eager", tune=False, cache=False), dynamic=True)
    for rows in (3, 5):
        torch.testing.assert_close(fast(x := torch.randn(rows, 4)), model(x))
    assert counts == [12]


class Handing(nn.Linear):
    def forward(self, x, state):
        return super().forward(x).tanh() * state.sum(), state.to(x.device)


@pytest.mark.parametrize("writes", [False, True])
@torch.no_grad()
def test_a_layer_that_hands_an_input_on_is_lowered_once_and_it_stays_the_input(writes, monkeypatch, tmp_path):
    def model(x, states):
        handed = []
        for layer, state in zip(layers, states, strict=True):
            x, state = layer(x, state)
            handed.append(state)
        return x, handed, handed[2].add_(1) if writes else None

    layers, counts, lower = [Handing(4, 4) for _ in range(6)], [], functional.lower_layers_once
    monkeypatch.setattr(functional, "lower_layers_once", lambda *args: counts.append(found := lower(*args)) or found)
    for is_warm in (False, True):
        fast = fg.compile(model, fg.Backend(compiler="eager", tune=False, cache=tmp_path))
        x, states = torch.randn(2, 4), [torch.rand(3) for _ in layers]
        expected = model(x, [state.clone() for state in states])
        torch.testing.assert_close(got := fast(x, states), expected)
        assert all(map(operator.is_, got[1], states)) and fg.starts(fast)[0].warm == is_warm
    assert len(counts[0]) >= 4
