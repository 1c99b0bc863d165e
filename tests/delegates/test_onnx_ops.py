"""Calls for which the runtime's own op or optimiser would give another result still give eager's."""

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


def near_layer_norm(x, power, keepdim):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(power).mean(-1, keepdim=keepdim) + 1e-5) * x[0] + x[1]


def padded_attention(x):
    allowed = x[0, 0, :, :1] > 0
    return F.scaled_dot_product_attention(x, x, x, allowed & (x[0, 0] > -0.9))


OFFLOADED = {
    "amax": (lambda x: (x.amax(1), x.amin(0, keepdim=True), x.max(), x.min()), ODD),
    "argmax": (lambda x: (x.argmax(1), x.argmin(), *x.max(0), *x.min(1, keepdim=True)), ODD),
    "sign": (torch.sign, ODD),
    "clamp by a tensor": (lambda x: x.clamp_max(x[0, 1]), ODD),
    "log1p": (lambda x: (x.log1p(), x.expm1()), SMALL),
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
    "fourth moment": (lambda x: near_layer_norm(x, 4, True), IMAGE[0, 0]),
    "mean without keepdim": (lambda x: near_layer_norm(x, 2, False), IMAGE[0, 0]),
    "norm far from zero": (lambda x: F.layer_norm(x, [4]), GRID + 4096),
    "scale before a product": (lambda x: (x * 1e-20) @ x.T, GRID * 1e20),
    "pooling": (lambda x: F.max_pool2d(x[None], 2, 1, 1), ODD),
    "repeated index": (lambda x: x.index_put((INDEX[1],), x[:2], accumulate=True), GRID),
    "tiny addend": (lambda x: (x * 0 + 1e-9).log(), GRID),
}
OTHERS = {
    "logaddexp": (lambda x: torch.logaddexp(x, x * 2), SMALL),
    "log_ndtr": (torch.special.log_ndtr, torch.tensor([-6.0, -20.0])),
    "order of ties and NaN": (lambda x: (*(x * 0).topk(2), *x.sort(stable=True)), ODD),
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


@pytest.mark.parametrize("name", OFFLOADED)
def test_a_call_runs_on_the_runtime(name):
    assert coverage(run(*OFFLOADED[name])) == 1


@pytest.mark.parametrize("name", OTHERS)
def test_a_call_is_right_wherever_it_runs(name):
    assert run(*OTHERS[name])


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (lambda x: torch.stack([x.log1p(), (x / 100).expm1()]), SMALL),
        (lambda x: torch.stack([x.sigmoid(), F.silu(x), x.softmax(0).log()]), torch.tensor([-60.0, -20.0, 20.0])),
        (lambda x: (x * 0.1 + 0.3).log10().masked_fill(x > 5, 0.7) + F.gelu(x) + (x @ x.T).sum(), GRID.double()),
    ],
)
def test_precision_is_eagers(program, x):
    backend = fg.Backend(compiler="eager", offload=fg.Offload(fg.delegates.OnnxRuntime(), min_block_size=1))
    result = torch.compile(program, backend=backend)(x)
    torch.testing.assert_close(result, program(x), rtol=8 * torch.finfo(x.dtype).eps, atol=0)


def offloaded_whole(program):
    offload = fg.Offload(fg.delegates.OnnxRuntime(), require_full=True)
    return torch.compile(program, backend=fg.Backend(compiler="eager", offload=offload))


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (lambda x: x.half().floor().float(), torch.tensor([0.99999, 2049.0, 7e4])),
        (lambda x: torch.where((x * x).isinf(), x + 1 - x, x), torch.tensor([300.0, 2.0, 4096.0]).half()),
        (lambda x: x.float().long() + x.to(torch.int8).long() + x.bool().long(), LARGE),
        (lambda x: torch.stack([(x * 3).sum(), x.amax(), x.clamp(min=5).cumsum(0)[-1]]), torch.tensor([2**55 + 1, 2])),
        (lambda x: 1 / torch.stack([x + 0, torch.where(x == 0, x, -x), x.trunc()]), torch.tensor([-0.0, 0.0, -0.5])),
    ],
    ids=["cast to half", "half arithmetic", "chains of casts", "large integers", "sign of zero"],
)
def test_roundings_are_exactly_eagers(program, x):
    assert torch.equal(offloaded_whole(program)(x), program(x))


@pytest.mark.parametrize("program", [F.embedding, lambda index, x: x.gather(1, index)])
def test_a_negative_index_raises_as_in_eager(program):
    run = offloaded_whole(program)
    assert torch.equal(run(INDEX, GRID), program(INDEX, GRID))
    with pytest.raises(Exception, match=r"(?i)out of"):
        run(-INDEX, GRID)


def test_an_op_that_is_not_verified_stays_in_torch_though_its_parts_are_supported():
    (block,) = run(torch.erfc, GRID)
    assert block.delegate is None and "shown to give PyTorch's result" in block.reasons[0]


def test_a_kernel_that_fails_its_test_is_not_used(monkeypatch):
    from fxgraft.delegates.onnx import kernels, support

    for op_type in ("Sin", "LayerNormalization"):
        convert, _, *rest = kernels._PROBES[op_type]
        monkeypatch.setitem(kernels._PROBES, op_type, (convert, torch.cos, *rest))
    monkeypatch.setattr(support.Support, "_all", {})
    taken, left = run(lambda x: F.layer_norm(x, [4]).sin(), GRID)
    assert taken.delegate is not None and "the installed Sin kernel" in left.reasons[0]


def test_a_negated_view_keeps_its_sign():
    run(lambda x: torch.complex(x, x).conj().imag.relu().add(1).tanh(), torch.randn(4, 8))
