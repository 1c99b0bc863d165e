"""Fuse RMSNorm and int8 quantisation, where each is an op that writes to an output argument, as engines have them."""

import torch

import fxgraft as fg


@fg.op("engine::rms_norm", mutates=("out",))
def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    out.copy_(torch.nn.functional.rms_norm(x, weight.shape, weight, eps))


@fg.op("engine::quantise", mutates=("out",))
def quantise(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    out.copy_((x / scale).round().clamp(-128, 127))


@fg.op("engine::rms_norm_quantise", mutates=("out",))
def rms_norm_quantise(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, eps: float
) -> None:
    out.copy_((torch.nn.functional.rms_norm(x, weight.shape, weight, eps) / scale).round().clamp(-128, 127))


def two_ops(out, x, weight, scale, eps):
    normed = torch.empty_like(x)
    rms_norm(normed, x, weight, eps)
    quantise(out, normed, scale)


example = (torch.empty(2, 8, dtype=torch.int8), torch.ones(2, 8), torch.ones(8), torch.ones(1), 1e-5)
rule = fg.Rule(two_ops, rms_norm_quantise, example=example, name="rms_norm_quantise")


class Layer(torch.nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps
        self.norm_weight = torch.nn.Buffer(torch.rand(64))
        self.scale = torch.nn.Buffer(torch.tensor([0.03]))
        self.weight = torch.nn.Buffer(torch.randint(-8, 8, (64, 64), dtype=torch.int8))

    def forward(self, x):
        normed, quantised = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int8)
        rms_norm(normed, x, self.norm_weight, self.eps)
        quantise(quantised, normed, self.scale)
        return x + (quantised.int() @ self.weight.int()) / 1024


model = torch.nn.Sequential(Layer(1e-5), Layer(1e-6), Layer(1e-5))
report = fg.check(
    model,
    (torch.randn(2, 5, 64),),
    backend=fg.Backend([rule]),
    expect={rms_norm_quantise: 3},
    forbid=[rms_norm, quantise],
)
print(report)
report.assert_ok()
