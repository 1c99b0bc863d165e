"""Seeded stacks of generated layers, and edits to them, held against the oracle and against eager."""

import random

import pytest
import torch
from torch import nn

import fxgraft as fg
from fxgraft.testing.calls.workload import Workload
from fxgraft.testing.oracle import Oracle
from fxgraft.testing.values.tolerance import Tolerance

STEPS = [
    "x = self.linear(x)",
    "x = self.act(x)",
    "x = x * self.gain",
    "x = x * getattr(self, 'extra', 1)",
    "x = x + ('extra' in self.__dict__)",
    "x = x * vars(self)['gain']",
    "x = x * self.options.get('scale', 1)",
    "x = x + len(self.options)",
    "x = x + self.index % 2",
    "x = x + self.training",
    "x = x * self.WIDE + LEVEL",
    "x = x + isinstance(self.act, Marked)",
    "x = x + (self.linear.bias is None)",
    "x = self.helper(x)",
    "x = x * self.closure()",
    "self.total.add_(x.sum(0))",
    "x = x + self.total",
    "self.total.data = self.total * 0.5",
    "try:\n            x = self.norm(x)\n        except AttributeError:\n            pass",
]
EDITS = [
    "layer.gain = 3",
    "layer.gain = 2.0",
    "layer.extra = 4",
    "layer.options['scale'] = 5",
    "layer.options['other'] = 5",
    "layer.act = nn.Sigmoid()",
    "layer.act = Marked()",
    "layer.linear.bias = None",
    "layer.norm = nn.LayerNorm(4)",
    "layer.eval()",
    "layer.WIDE = 6",
    "layer.helper = torch.sin",
    "layer.closure = giving(7)",
    "layer.register_forward_hook(lambda module, args, result: result + 1)",
    "Layer.WIDE = 8",
    "Layer.helper = lambda self, x: x.cos()",
    "LEVEL = 9",
]
SOURCE = """
LEVEL = 1

class Marked(nn.Tanh):
    pass

def giving(value):
    return lambda: value

class Layer(nn.Module):
    WIDE = 1

    def __init__(self, index):
        super().__init__()
        self.linear, self.act, self.total = nn.Linear(4, 4), nn.Tanh(), nn.Buffer(torch.ones(4))
        self.index, self.gain, self.options, self.closure = index, 2, dict(scale=2), giving(2)

    def helper(self, x):
        return x - 1

    def forward(self, x):
        {}
        return self.linear(x).tanh()

model = nn.Sequential(*map(Layer, range(4)))
"""


def build(steps, edits):
    """The code is in no file, so only guards and descriptions tell one version from another."""
    scope = {"__name__": "generated", "nn": nn, "torch": torch}
    torch.manual_seed(0)
    exec(SOURCE.format("\n        ".join(steps)), scope)
    for at, edit in edits:
        exec(edit, scope | {"layer": scope["model"][at]} if edit.startswith("layer") else scope)
    return scope["model"]


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_no_shortcut_changes_the_graph(seed, tmp_path):
    chance, x = random.Random(seed), torch.randn(3, 4)
    steps, backend = chance.sample(STEPS, 6), fg.Backend(compiler="eager", tune=False, cache=tmp_path)
    edits = [(chance.randrange(4), edit) for edit in chance.sample(EDITS, 3)]
    fg.compile(build(steps, edits[:2]), backend)(x)
    model = build(steps, edits)
    assert not list(Oracle(Workload(model, [((x,), {})], grad=False), backend, None, Tolerance(None, None)).faults())
    torch.testing.assert_close(fg.compile(model, backend)(x), build(steps, edits)(x))
