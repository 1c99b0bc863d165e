"""A very small decoder, with its norms and attention spelled out."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.2 * torch.randn(width)), 1e-6

    def forward(self, x):
        h = x.float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.first, self.second, self.fused = Norm(width), Norm(width), fused
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate_up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x, future):
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.qkv(self.first(x)).chunk(3, -1))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.mT * 0.25).masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.second(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self, layers=3, width=16, fused=False, checkpointed=False):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(50, width), Norm(width), nn.Linear(width, 50)
        self.layers = nn.ModuleList(Layer(width, fused) for _ in range(layers))
        self.checkpointed = checkpointed

    def forward(self, ids):
        x = self.embedding(ids)
        future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        for layer in self.layers:
            x = checkpoint(layer, x, future, use_reentrant=False) if self.checkpointed else layer(x, future)
        return self.head(self.norm(x))


def ids(length=7):
    return (torch.randint(0, 50, (2, length)),)
