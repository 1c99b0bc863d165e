import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watching import agrees, barrier, tensors

import fxgraft as fg


@fg.prepare
def stacked(*weights):
    return torch.cat(weights)


def one_product(x, *rest):
    weights, biases = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    biases = [w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)]
    return F.linear(x, stacked(*weights), torch.cat(biases)).split([len(weight) for weight in weights], -1)


RULES = [fg.Rule(fg.patterns.qkv, one_product), fg.Rule(fg.patterns.gate_up, one_product)]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 4, bias=False), nn.Linear(8, 4)

    def forward(self, x, memory):
        results = self.q(x), self.k(memory), self.v(memory)
        q, k, v = (result.unflatten(-1, (-1, 4)).transpose(1, 2) for result in results)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


class Gated(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.gate, self.up, self.after = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 8)), after

    def forward(self, x):
        return F.silu(F.linear(x, self.gate)) * self.after(x @ self.up)


class SideBySide(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.cross, self.mlp = Attention(), Attention(), Gated()

    def forward(self, x, memory):
        return self.own(x, x) + self.cross(x, memory) + self.mlp(x)


@pytest.mark.parametrize("trained", [False, True])
def test_groups_are_found_and_their_parts_are_not_copied(trained):
    model, args = SideBySide().requires_grad_(False), tensors((2, 3, 8), (2, 5, 8), requires_grad=trained)
    watch = agrees(model, args, passes=RULES)
    assert watch.sites == {"qkv": 1, "gate_up": 1}, watch.reasons
    assert len(watch.calls("aten::clone")) == len(agrees(model, args).calls("aten::clone"))


@pytest.mark.parametrize("after", [barrier, lambda x: x.view(-1).view(2, 3, 8), lambda x: x.as_strided((8,), (2,))])
def test_a_part_is_copied_for_what_counts_on_its_strides(after):
    watch = agrees(Gated(after).requires_grad_(False), tensors((2, 3, 8)), passes=RULES)
    assert (watch.count, len(watch.calls("aten::clone"))) == (1, 1)


def test_layers_come_in_order_and_four_are_no_group():
    layers = [nn.Linear(8, size).requires_grad_(False) for size in (2, 4, 6, 8)]
    in_order = fg.Rule(fg.patterns.qkv, one_product, when=lambda x, *rest: list(map(len, rest[:3])) == [2, 4, 6])
    assert agrees(lambda x: [layer(x.mT) for layer in layers[:3]], tensors((2, 8, 3)), passes=[in_order]).count == 1
    assert "4 linear layers" in agrees(lambda x: [layer(x) for layer in layers], tensors((3, 8)), passes=RULES).reasons


def test_autocast():
    with torch.autocast("cpu"):
        watch = agrees(SideBySide().requires_grad_(False), tensors((2, 3, 8), (2, 5, 8)), passes=RULES, tolerance=0.1)
    assert watch.count == 2, watch.reasons
