"""A tensor-parallel model in which one op takes the place of each all-reduce, residual add and RMSNorm.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

Run with plain python, it starts two ranks on this machine itself.
"""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxgraft as fg

WIDTH, HIDDEN, LAYERS = 64, 256, 3


def rms_norm(x, weight, eps):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def reduce_add_norm(x, residual, weight, eps):
    total = x.clone()
    dist.all_reduce(total)
    total = total + residual
    return rms_norm(total, weight, eps), total


def like_residual(x, residual, weight, eps):
    return residual.new_empty(residual.shape), residual.new_empty(residual.shape)


@fg.op("parallel::all_reduce_add_rms_norm", fake=like_residual)
def fused(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    total += residual
    return F.rms_norm(total, weight.shape, weight, eps), total


class Block(nn.Module):
    """One of `ranks` shards of an MLP: some columns of the first product, and those rows of the second."""

    def __init__(self, rank, ranks):
        super().__init__()
        up, down = torch.randn(HIDDEN, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
        self.up = nn.Parameter(up.tensor_split(ranks, 0)[rank].clone())
        self.down = nn.Parameter(down.tensor_split(ranks, 1)[rank].clone())
        self.weight, self.sharded = nn.Parameter(torch.rand(WIDTH) + 0.5), ranks > 1

    def forward(self, x, residual):
        x = F.linear(F.silu(F.linear(x, self.up)), self.down)
        if self.sharded:
            dist.all_reduce(x)
        residual = x + residual
        return rms_norm(residual, self.weight, 1e-6), residual


class Model(nn.Module):
    def __init__(self, rank=0, ranks=1):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(rank, ranks) for _ in range(LAYERS))

    def forward(self, x):
        residual = x
        for block in self.blocks:
            x, residual = block(x, residual)
        return x


@torch.no_grad()
def main():
    whole, shard = Model(), Model(dist.get_rank(), dist.get_world_size())
    x = torch.randn(2, 5, WIDTH)
    rule = fg.Rule(reduce_add_norm, fused, example=(x, x, torch.ones(WIDTH), 1e-5))
    backend = fg.Backend([rule])

    report = fg.check(shard, (x,), backend=backend, expect={fused: LAYERS}, forbid=[dist.all_reduce])
    if dist.get_rank() == 0:
        print(report)
    report.assert_ok()
    torch.testing.assert_close(torch.compile(shard, backend=backend)(x), whole(x), rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        sys.exit(subprocess.call([*torchrun, "--nproc-per-node=2", __file__]))
    dist.init_process_group("gloo")
    try:
        main()
    finally:
        dist.destroy_process_group()
