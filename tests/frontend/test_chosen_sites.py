"""The route that users run: the default compiler, a second size, and a second start on the same cache."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxgraft as fg


@fg.prepare
def stacked(*weights):
    return torch.cat(weights)


def one_product(x, q_weight, k_weight, v_weight, *biases):
    return F.linear(x, stacked(q_weight, k_weight, v_weight)).chunk(3, -1)


def flash(query, key, value, scale):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def folded(x, weight, bias, mean, variance, norm_weight, norm_bias, eps, stride, padding, dilation, groups):
    scale = norm_weight * (variance + eps).rsqrt()
    return F.conv1d(x, weight * scale[:, None, None], (bias - mean) * scale + norm_bias, stride, padding)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8))
        self.q, self.k, self.v, self.head = (nn.Linear(8, 8, bias=False) for _ in range(4))

    def forward(self, x):
        x = self.stem(x).mT
        q, k, v = (layer(x)[:, None] for layer in (self.q, self.k, self.v))
        positions = torch.arange(x.shape[1])
        return self.head(F.scaled_dot_product_attention(q, k, v, positions <= positions[:, None]))


def test_required_rules_hold_at_a_warm_start():
    rules = [
        fg.Rule(fg.patterns.conv_norm, folded, required=True, only=["stem"]),
        fg.Rule(fg.patterns.qkv, lambda *args: one_product(*args), required=True),
        fg.Rule(fg.patterns.causal_attention, flash, required=True),
        fg.Rule(fg.patterns.linear, lambda *args: F.linear(*args) * 2, only=["head"], tolerance=1),
    ]
    model = Model().eval().requires_grad_(False)
    for is_warm in (False, True):
        compiled = fg.compile(model, fg.Backend(rules), dynamic={"x": {2: fg.Dim("length", 2, 64)}})
        for length in (5, 9):
            x = torch.randn(2, 8, length)
            torch.testing.assert_close(compiled(x), model(x) * 2)
        assert [start.warm for start in fg.starts(compiled)] == [is_warm]
    with torch.compiler.set_stance("force_eager"), pytest.raises(fg.RequiredRuleError, match="runs eagerly"):
        compiled(x)
