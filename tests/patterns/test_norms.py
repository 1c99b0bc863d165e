import pytest
import torch
import torch.nn.functional as F
from watching import agrees, tensors

import fxgraft as fg

EPS = 1e-3


@fg.op("norms::rms_norm")
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (unit(x.float(), eps) * weight).to(x.dtype)


@fg.op("norms::add_rms_norm_", mutates=("x", "residual"))
def add_rms_norm_(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    residual.add_(x)
    x.copy_(unit(residual.float(), eps) * weight)


def in_place(x, residual, weight, eps):
    add_rms_norm_(x, residual, weight, eps)
    return x, residual


def unit(h, eps=EPS):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)


RMS = {
    "rounds before the weight": lambda x, w: w * unit(x.float()).to(x.dtype),
    "rounds after the weight": lambda x, w: (w * unit(x.float())).to(x.dtype),
    "weight is an offset": lambda x, w: (unit(x.float()) * (1 + w.float())).type_as(x),
    "only the mean is wide": lambda x, w: (
        w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + EPS)).to(w.dtype)
    ),
    "never wide": lambda x, w: unit(x) * w,
    "divides": lambda x, w: x / ((x * x).mean(dim=2, keepdim=True) + EPS).sqrt() * w,
    "reciprocal": lambda x, w: x * (x.square().mean(-1, keepdim=True) + EPS).sqrt().reciprocal() * w,
    "power": lambda x, w: x * (x.square().mean(-1).unsqueeze(-1) + EPS) ** -0.5 * w,
    "sums": lambda x, w: x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 8 + EPS) * w,
    "sums and multiplies": lambda x, w: x / (x.square().sum(-1, keepdim=True) * (1 / 8) + EPS).sqrt() * w,
    "no eps": lambda x, w: x * x.square().mean(-1, keepdim=True).rsqrt() * w,
    "fused": lambda x, w: F.rms_norm(x, (8,), w, EPS),
    "fused, default eps": lambda x, w: F.rms_norm(x, (8,), w),
}
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])


@DTYPES
@pytest.mark.parametrize("name", RMS)
def test_rms_norm(name, dtype, tolerance):
    args = tensors((2, 3, 8), (8,), dtype=dtype)
    watch = agrees(RMS[name], args, passes=[fg.Rule(fg.patterns.rms_norm, rms_norm)], tolerance=tolerance)
    (call,) = watch.calls(rms_norm)
    assert call.args[0].op == "placeholder"
    assert call.meta["val"].dtype == dtype
    default = agrees(RMS[name], args, passes=None, tolerance=tolerance)
    assert (default.count, len(default.calls(F.rms_norm))) == (not name.startswith("fused"), 1)


@pytest.mark.parametrize("name", ["rounds before the weight", "fused"])
@pytest.mark.parametrize("how", ["dynamic", "training"])
def test_the_route_does_not_change_the_count(name, how):
    args = tensors((2, 3, 8), (8,), requires_grad=how == "training")
    assert (
        agrees(RMS[name], args, passes=[fg.Rule(fg.patterns.rms_norm, rms_norm)], dynamic=how == "dynamic").count == 1
    )


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x, w: w * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + EPS), "dimension 1"),
        (lambda x, w: w * x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + EPS), "constant 4"),
        (lambda x, w: w * unit(x).to(torch.float8_e4m3fn).float(), "rounds to float8_e4m3fn"),
        (lambda x, w: w * unit(x).bfloat16(), "rounds to bfloat16"),
    ],
)
def test_what_is_no_rms_norm(program, reason):
    watch = agrees(program, tensors((2, 3, 8), (8,)), passes=None)
    assert watch.count == 0
    assert reason in watch.reasons


@DTYPES
@pytest.mark.parametrize("name", ["rounds before the weight", "weight is an offset", "fused"])
def test_add_rms_norm_in_place_keeps_every_hidden_state(name, dtype, tolerance):
    def program(x, w):
        states, normed = [], x.cos()
        for _ in range(3):
            x = x + normed.sin()
            states.append(x)
            normed = RMS[name](x, w)
        return normed, states

    rule = fg.Rule(fg.patterns.add_rms_norm, in_place)
    assert agrees(program, tensors((2, 3, 8), (8,), dtype=dtype), passes=[rule], tolerance=3 * tolerance).count == 3


def test_add_rms_norm_with_a_wide_sum():
    def program(x, residual, w):
        total = x.float() + residual.float()
        return unit(total).to(x.dtype) * w, total.to(x.dtype)

    args = tensors((3, 8), (3, 8), (8,), dtype=torch.bfloat16)
    assert agrees(program, args, passes=[fg.Rule(fg.patterns.add_rms_norm, in_place)], tolerance=4e-2).count == 1


def by_var_mean(x, w, b):
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - mean) * torch.rsqrt(variance + EPS) * w + b


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w, b: F.layer_norm(x, (8,), w, b, EPS),
        lambda x, w, b: F.layer_norm(x, (8,), w, None, EPS),
        lambda x, w, b: F.layer_norm(x, (8,), eps=EPS) * w + b,
        lambda x, w, b: w * unit(centred(x)) + b,
        lambda x, w, b: w * unit(centred(x)) + x,
        lambda x, w, b: w * centred(x) / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + EPS) + b,
        by_var_mean,
    ],
)
def test_layer_norm(program):
    @fg.op("norms::layer_norm")
    def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

    watch = agrees(program, tensors((2, 3, 8), (8,), (8,)), passes=[fg.Rule(fg.patterns.layer_norm, layer_norm)])
    assert len(watch.calls(layer_norm)) == 1
    assert len(agrees(program, tensors((2, 3, 8), (8,), (8,)), passes=None).calls("aten::native_layer_norm")) == 1


def test_an_unbiased_variance_is_no_layer_norm():
    def program(x, w):
        return w * centred(x) / torch.sqrt(x.var(-1, keepdim=True) + EPS)

    assert agrees(program, tensors((3, 8), (8,)), passes=None).count == 0
