import pytest
import torch
from watching import agrees, tensors

import fxgraft as fg
from fxgraft.lower.tracing import DEFAULT


@pytest.mark.parametrize(
    "name", sorted(set(fg.patterns.__all__) - {"attention", "causal_attention", "conv_norm", "gate_up", "qkv"})
)
def test_each_spelling_traces_and_is_looked_for_in_its_own_graph(name):
    pattern = getattr(fg.patterns, name)
    for spelling in pattern.spellings:
        assert spelling in pattern.spellings_in(spelling.skeleton(pattern.example, DEFAULT).index)


def gated(activation):
    return lambda x, cos, sin: activation(x.chunk(2, -1)[1]) * x.chunk(2, -1)[0]


def by_chunks(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def by_pairs(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("swiglu", gated(torch.nn.functional.silu)),
        ("geglu", gated(lambda x: torch.nn.functional.gelu(x, approximate="tanh"))),
        ("swiglu", lambda x, cos, sin: x.chunk(2, -1)[0] * torch.nn.functional.silu(x.chunk(2, -1)[1])),
        ("rope", by_chunks),
        ("rope_interleaved", by_pairs),
    ],
)
def test_halves_of_a_dynamic_width(name, program):
    pattern = getattr(fg.patterns, name)
    calls = [tensors((2, 3, 5, 2 * half), (5, half), (5, half)) for half in (8, 11)]
    watch = agrees(program, *calls, passes=[fg.Rule(pattern, pattern.function)], dynamic=True)
    assert (watch.graphs, watch.count) == (1, 1), watch.reasons
