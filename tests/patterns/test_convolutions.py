import pytest
import torch
from torch import nn
from watching import agrees, tensors

import fxgraft as fg


def folding(x, weight, bias, mean, variance, norm_weight, norm_bias, eps, stride, padding, dilation, groups):
    scale = (variance + eps).rsqrt() * (1 if norm_weight is None else norm_weight)
    bias = ((0 if bias is None else bias) - mean) * scale + (0 if norm_bias is None else norm_bias)
    weight = (weight * scale.view(-1, *[1] * (x.dim() - 1))).to(x.dtype)
    return torch.convolution(x, weight, bias.to(x.dtype), stride, padding, dilation, False, [0] * len(stride), groups)


RULE = fg.Rule(fg.patterns.conv_norm, folding)


class Frozen(nn.BatchNorm2d):
    def forward(self, x):
        rows = self.weight, self.bias, self.running_mean, self.running_var
        weight, bias, mean, variance = (row.reshape(1, -1, 1, 1) for row in rows)
        scale = weight * (variance + self.eps).rsqrt()
        return x * scale + (bias - mean * scale)


def network(*layers):
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 2)
    return model


def mixed():
    return network(
        *(nn.Conv2d(4, 6, 3, stride=(2, 1), padding=(1, 2)), nn.BatchNorm2d(6, eps=0.1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=6, bias=False), nn.BatchNorm2d(6, momentum=None)),
        *(nn.Conv2d(6, 4, 3, padding="same", groups=2), nn.BatchNorm2d(4, affine=False, momentum=0.3)),
        *(nn.Conv2d(4, 4, 1, bias=False), Frozen(4)),
    )


@pytest.mark.parametrize("trained", [False, True])
def test_each_site_gets_its_own_geometry(trained):
    watch = agrees(mixed(), tensors((2, 4, 9, 11), requires_grad=trained), passes=[RULE])
    assert (watch.count, watch.reasons) == (4, "")


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(rank):
    model = network(getattr(nn, f"Conv{rank}d")(2, 4, 3, stride=2), getattr(nn, f"BatchNorm{rank}d")(4))
    assert agrees(model, tensors((2, 2, *[5] * rank)), passes=[RULE]).count == 1


def test_autocast():
    with torch.autocast("cpu"):
        watch = agrees(mixed()[:5], tensors((2, 4, 9, 9)), passes=[RULE], tolerance=0.1)
    assert watch.count == 2, watch.reasons


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ((nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)), "statistics of the batch"),
        ((nn.ConvTranspose2d(4, 4, 1), nn.BatchNorm2d(4)), "transposed"),
    ],
)
def test_refusals(layers, reason):
    watch = agrees(network(*layers), tensors((2, 4, 3, 3)), passes=[RULE])
    assert not watch.count and reason in watch.reasons
