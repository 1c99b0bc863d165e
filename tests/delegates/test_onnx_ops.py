"""Calls whose conversion by the exporter is wrong, or that the runtime has no kernel for, still give eager's result."""

import math

import pytest
import torch
import torch.nn.functional as F
from mocks import offloaded

import fxgraft as fg
from fxgraft.offload import coverage

pytest.importorskip("onnxruntime")

NAN, INF = math.nan, math.inf
ODD = torch.tensor([[1.0, NAN, 3.0], [0.0, -2.0, -INF], [INF, 5.0, NAN]])
SMALL = torch.tensor([1e-9, -1e-9, 1e-4, 0.0, 3.0, 200.0])
LARGE = torch.tensor([2**40 + 1, -(2**40) - 1, 7])
IMAGE = torch.arange(50.0).sin().view(1, 2, 5, 5)
GRID = torch.arange(12.0).view(3, 4)
INDEX = torch.tensor([[0, 1], [1, 1]])


def row_filled(x):
    y = x * 2
    y[1:] = x[0]
    return y


def padded_attention(x):
    allowed = x[0, 0, :, :1] > 0
    return F.scaled_dot_product_attention(x, x, x, allowed & (x[0, 0] > -0.9))


REPAIRED = {
    "amax": (lambda x: (x.amax(1), x.amin(0, keepdim=True), x.max(), x.min()), ODD),
    "argmax": (lambda x: (x.argmax(1), x.argmin(), *x.max(0), *x.min(1, keepdim=True)), ODD),
    "sign": (torch.sign, ODD),
    "clamp by a tensor": (lambda x: x.clamp_max(x[0, 1]), ODD),
    "log1p": (lambda x: (x.log1p(), x.expm1()), SMALL),
    "logaddexp": (lambda x: torch.logaddexp(x, x * 2), SMALL),
    "remainder": (lambda x: (x % 0.7, x % -3.0), torch.tensor([1e7, -1e7, 2.5, -6.0])),
    "floor division": (lambda x: torch.div(x, 3, rounding_mode="floor"), LARGE),
    "broadcast copy": (row_filled, GRID),
    "idle squeeze": (lambda x: x.squeeze(0).exp(), GRID),
    "sum in a wider dtype": (lambda x: x.sum(dtype=torch.float32), torch.full((8,), 6e4, dtype=torch.float16)),
    "sum of booleans": (lambda x: (x > 2).sum(1), GRID),
    "ignored input": (lambda x: torch.baddbmm(x[None], x[None, 1:2, :1].expand(1, 3, 1), x[None, 1:2], beta=0), ODD),
    "masked softmax": (
        lambda x: (x.masked_fill(x > 9, -INF).log_softmax(1), x.masked_fill(x > 7, -INF).softmax(1)),
        GRID,
    ),
    "query with nothing to attend to": (padded_attention, IMAGE),
    "ops of two opsets": (lambda x: F.grid_sample(F.gelu(x), x.permute(0, 2, 3, 1), align_corners=False), IMAGE),
    "tiny addend": (lambda x: (x * 0 + 1e-9).log(), GRID),
}
OTHERS = {
    "atan2": (lambda x: torch.atan2(x * 0, -x), GRID),
    "diagonal": (lambda x: x.diagonal() + 1, ODD),
    "integer power": (lambda x: x**1 + (x % 5) ** (x % 3), LARGE),
    "truncating division": (lambda x: torch.div(x, 3, rounding_mode="trunc"), LARGE),
    "norm": (lambda x: (torch.linalg.vector_norm(x, keepdim=True), torch.linalg.vector_norm(x, INF, 1)), ODD),
    "no dimensions": (lambda x: torch.linalg.vector_norm(x, dim=0) + x.sum(0), torch.tensor(-2.0)),
    "divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=3), IMAGE),
    "scale factor": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), IMAGE),
    "antialias": (lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True), IMAGE),
    "scatter of a part": (lambda x: x.scatter(1, INDEX, x + 1).scatter_add(1, INDEX, x)[:1], GRID),
    "scatter mean": (lambda x: x.scatter_reduce(1, INDEX, x[:2, :2], "mean"), GRID),
    "half scatter": (lambda x: x.scatter_add(1, INDEX, x[:2, :2]), GRID.half()),
    "embedding bag": (lambda x: F.embedding_bag(INDEX, x), GRID),
    "bfloat16 product": (lambda x: (x @ x.T).relu(), GRID.bfloat16()),
    "random": (lambda x: F.dropout(x.exp(), 0.5).sqrt(), GRID),
    "complex": (lambda x: torch.fft.fft(x.exp()).abs().sqrt(), GRID / 9),
}


def run(program, x):
    blocks = offloaded(program, (x,), delegate=fg.delegates.OnnxRuntime(), min_block_size=1).blocks
    assert not [reason for block in blocks for reason in block.reasons if "failed" in reason]
    return blocks


@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_call_runs_on_the_runtime(name):
    assert coverage(run(*REPAIRED[name])) == 1


@pytest.mark.parametrize("name", OTHERS)
def test_a_call_is_right_wherever_it_runs(name):
    assert run(*OTHERS[name])


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (lambda x: torch.stack([x.log1p(), (x / 100).expm1()]), SMALL),
        (lambda x: (x * 0.1 + 0.3).log10().masked_fill(x > 5, 0.7) + F.gelu(x) + (x @ x.T).sum(), GRID.double()),
    ],
)
def test_precision_is_eagers(program, x):
    backend = fg.Backend(compiler="eager", offload=fg.Offload(fg.delegates.OnnxRuntime(), min_block_size=1))
    result = torch.compile(program, backend=backend)(x)
    torch.testing.assert_close(result, program(x), rtol=8 * torch.finfo(x.dtype).eps, atol=0)


def test_a_negated_view_keeps_its_sign():
    run(lambda x: torch.complex(x, x).conj().imag.relu().add(1).tanh(), torch.randn(4, 8))
