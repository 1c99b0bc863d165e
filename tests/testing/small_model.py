"""A small model, and right rules for it to stand beside the broken ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxgraft as fg


def rms_norm(x, weight, eps):
    h = x.float()
    return weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.2 * torch.randn(width))

    def forward(self, x):
        return rms_norm(x, self.weight, 1e-5)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = Norm(width)
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        return x + (self.down(F.silu(self.gate(h)) * self.up(h)).tanh() - 0.25).exp()


class Model(nn.Module):
    def __init__(self, layers=2, width=32):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.register_buffer("seen", torch.zeros(width))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        self.seen.add_(x.sum((0, 1)))
        return x


def build(dtype=torch.float32, layers=2, rows=8):
    torch.manual_seed(0)
    return Model(layers).to(dtype).requires_grad_(False), (torch.randn(2, rows, 32).to(dtype),)


@fg.op("small::swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def innocents():
    shifted = fg.Rule(
        lambda x, c: (x - c).exp(), lambda x, c: (x + -c).exp(), example=(torch.ones(4), 0.5), name="shifted"
    )
    return fg.Rule(fg.patterns.swiglu, swiglu), shifted


def check(model, args, *passes, **options):
    return fg.check(model, args, backend=fg.Backend(passes, compiler="eager", tune=False), **options)
