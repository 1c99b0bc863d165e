import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watching import agrees, tensors

import fxgraft as fg


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8).bfloat16(), requires_grad=False)

    def forward(self, x, hidden):
        wide = x.to(torch.float32)
        x = self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        x = (x @ x.mT * 0.1).masked_fill(hidden, -torch.inf).float().softmax(-1).to(x.dtype) @ x
        return F.scaled_dot_product_attention(x, x, x, ~hidden)


@pytest.mark.parametrize("decomposed", [False, True])
def test_rules_fire_in_an_exported_program(decomposed):
    args = *tensors((2, 2, 5, 8), dtype=torch.bfloat16), torch.ones(5, 5, dtype=torch.bool).triu(1)
    program = torch.export.export(Block(), args)
    module = (program.run_decompositions() if decomposed else program).module()
    watch = agrees(module, args, passes=None, tolerance=0.05)
    assert watch.sites == {"rms_norm": 1, "attention": 1 + decomposed}, watch.reasons


def test_with_default_settings_at_two_sizes():
    class Norm(nn.Module):
        def forward(self, x, weight):
            wide = x.to(torch.float32)
            return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    args = tensors((3, 8), (8,))
    module = torch.export.export(Norm(), args, dynamic_shapes=({0: torch.export.Dim("rows")}, None)).module()
    compiled = fg.compile(module)
    for call in (args, tensors((5, 8), (8,))):
        torch.testing.assert_close(compiled(*call), module(*call))
    assert fg.check(module, args).matches["rms_norm"] == 1
