"""Each C++ kernel against float64, built for this CPU's vectors and for the narrowest, which any CPU has."""

import functools
import itertools
import platform

import pytest
import torch
import torch.nn.functional as F

import fxgraft as fg
from fxgraft.kernels import native
from fxgraft.kernels.int8.rules import int8_linear, quantise

BUILDS = [(torch.float32, None), (torch.bfloat16, None)]
if platform.machine() == "x86_64":
    BUILDS += [(torch.float32, "avx"), (torch.bfloat16, "avx512f")]


@pytest.fixture(scope="module", params=BUILDS, ids=str)
def build(request):
    dtype, left_out = request.param
    if left_out is None:
        return dtype, native.load(dtype)
    return dtype, built_without(dtype, left_out)


@functools.cache
def built_without(dtype, feature):
    return native._open(dtype, f"{native.namespace_of(dtype)}_no_{feature}", None, f"-mno-{feature}")[0]


def assert_near(got, exact, atol=1e-4):
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=atol, equal_nan=True)


def softmax_error(dtype):
    """In bfloat16 the softmax may be rounded, as it is in torch's kernel."""
    return 1e-5 if dtype == torch.float32 else 6e-3


def assert_linear(ops, x, weight, bias):
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert_near(ops.few_rows(x, weight, bias), exact)
    assert_near(ops.packed_linear(x, ops.pack(weight), bias, len(weight)), exact)


def test_linear_with_every_remainder_of_every_size(build):
    dtype, ops = build
    sizes = [0, 1, 2, 3, 4, 7, 13, 32, 45, 275], [1, 4, 7, 24, 130], [1, 8, 18, 47, 320]
    for rows, outputs, depth in itertools.product(*sizes):
        x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, depth), (outputs, depth), (outputs,)])
        assert_linear(ops, x, weight, bias if depth % 4 else None)
        assert_linear(ops, x, weight.bfloat16().to(dtype).T.contiguous().T, bias if depth % 4 else None)


@pytest.mark.parametrize("rows", [2, 15])
def test_nan_and_infinity_stay_in_their_row_and_column(build, rows):
    dtype, ops = build
    x, weight = torch.rand(rows, 38).to(dtype) + 1, torch.rand(6, 38).bfloat16().to(dtype) + 1
    x[0, 3], weight[4, 0], weight[1, 36] = torch.nan, torch.inf, -torch.inf
    assert_linear(ops, x, weight, None)


def test_a_widened_weight_is_packed_in_half_only_if_no_bit_is_lost():
    ops, weight = native.load(torch.float32), torch.randn(256, 64).bfloat16().float()
    assert ops.pack(weight).numel() < 0.51 * weight.nbytes
    weight[200, 63] = 1 + 2**-20
    assert ops.packed_linear(torch.eye(64), ops.pack(weight), None, 256).equal(weight.T)


def test_int8(build):
    dtype, ops = build
    for rows, outputs, depth in itertools.product([0, 1, 3, 9, 140], [1, 32, 70], [4, 52]):
        x, bias = torch.randn(rows, depth).to(dtype), torch.randn(outputs).to(dtype)
        packed, scales = quantise(torch.randn(outputs, depth))
        exact = int8_linear.reference(x.double(), packed, scales, bias.double())
        assert_near(ops.int8_linear(x, packed, scales, bias), exact)


def test_layers_side_by_side_give_what_each_gives(build):
    dtype, ops = build
    weights = [torch.randn(70, 12).to(dtype), torch.randn(5, 12).bfloat16().to(dtype), torch.randn(32, 12).to(dtype)]
    biases = [None, torch.randn(5).to(dtype), torch.randn(32).to(dtype)]
    for rows, count, is_int8 in itertools.product([0, 1, 300], [2, 3], [False, True]):
        x, layers, alone = torch.randn(rows, 12).to(dtype), [], []
        for weight, bias in zip(weights[:count], biases, strict=False):
            packed, scales = quantise(weight) if is_int8 else (ops.pack(weight), None)
            layers += [packed, scales, bias, len(weight)]
            alone += [
                ops.int8_linear(x, packed, scales, bias) if is_int8 else ops.packed_linear(x, packed, *layers[-2:])
            ]
        together = (ops.two_linears if count == 2 else ops.three_linears)(x, *layers)
        torch.testing.assert_close(list(together), alone, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "added"])
def test_attention(build, kind):
    dtype, ops = build
    for queries, keys, (heads, shared), width in itertools.product([1, 3, 45], [1, 19, 70], [(2, 2), (6, 2)], [8, 40]):
        depth = 24 if width == 8 else 17
        query = torch.randn(2, queries, heads, depth).to(dtype).transpose(1, 2)
        key, value = torch.randn(2, shared, keys, depth).to(dtype), torch.randn(2, shared, keys, width).to(dtype)
        mask = {"boolean": torch.rand(2, 1, queries, keys) < 0.6, "added": torch.randn(1, heads, 1, keys).to(dtype)}
        mask = mask.get(kind)
        wide = query.double(), key.double(), value.double(), mask.double() if kind == "added" else mask
        exact = F.scaled_dot_product_attention(*wide, is_causal=kind == "causal", scale=0.3, enable_gqa=True)
        assert_near(
            ops.attention(query, key, value, mask, 0.3, kind == "causal").transpose(1, 2),
            exact,
            atol=softmax_error(dtype),
        )


@pytest.mark.parametrize("hidden", [False, -torch.inf, "min"])
def test_attention_skips_masked_keys_only_where_that_changes_nothing(build, hidden):
    dtype, ops = build
    kept = torch.ones(1, 1, 70, 100).tril().bool()
    kept[..., 40, :] = False
    fill = torch.finfo(dtype).min if hidden == "min" else hidden
    mask = kept if hidden is False else torch.zeros(kept.shape, dtype=dtype).masked_fill(~kept, fill)
    for garbage in (None, 1, 2):
        tensors = [torch.randn(1, 2, length, 8).to(dtype) for length in (70, 100, 100)]
        if garbage:
            tensors[garbage][0, 0, -1, 0] = torch.nan
        scores = tensors[0].double() @ tensors[1].double().mT
        weights = (scores + (kept.double().log() if hidden is False else mask.double())).softmax(-1)
        weights[0, :, 40] = weights[0, :, 40].nan_to_num() if hidden != "min" else weights[0, :, 40]
        exact = weights @ tensors[2].double()
        exact[0, 0] = torch.nan if garbage == 1 else exact[0, 0]
        assert_near(ops.attention(*tensors, mask, 1.0, False).transpose(1, 2), exact, atol=softmax_error(dtype))


def test_convolution(build):
    dtype, ops = build
    axes = [(1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 0, 2), (2, 3, 3, 1)]
    for down, across, (batch, channels, outputs) in itertools.product(axes, axes, [(1, 3, 70), (3, 18, 33), (0, 2, 5)]):
        taps, *geometry = zip(down, across, strict=True)
        x = torch.randn(batch, 7, 9, channels).to(dtype).permute(0, 3, 1, 2)
        x[:1, 0, 0, 0] = torch.nan
        weight, bias = torch.randn(outputs, channels, *taps).to(dtype), torch.randn(outputs).to(dtype)
        given = x, ops.pack(weight.permute(0, 2, 3, 1).flatten(1)), bias
        plain = ops.conv(*given, None, False, *down, *across)
        assert_near(plain, F.conv2d(x.double(), weight.double(), bias.double(), *geometry))
        addend = torch.randn_like(plain)
        folded = ops.conv(*given, addend, True, *down, *across)
        torch.testing.assert_close(folded, (plain + addend).relu(), rtol=0, atol=0, equal_nan=True)
        ops.conv_onto(*given, addend, True, *down, *across)
        torch.testing.assert_close(addend, folded, rtol=0, atol=0, equal_nan=True)


def test_what_does_not_fit_raises():
    ops, x, weight = native.load(torch.float32), torch.randn(2, 8), torch.randn(8, 8)
    for call in [
        lambda: ops.few_rows(x, weight[:, :4], None),
        lambda: ops.few_rows(x.double(), weight, None),
        lambda: ops.few_rows(x, weight, torch.ones(1)),
        lambda: ops.packed_linear(x, ops.pack(weight)[:64].clone(), None, 8),
        lambda: ops.attention(*[x[None, None]] * 3, torch.ones(1, 1, 2, 3), 1.0, False),
    ]:
        with pytest.raises(RuntimeError, match=r"must|not"):
            call()


def test_without_a_compiler_they_are_no_candidates(monkeypatch):
    def fail():
        raise RuntimeError("No working C++ compiler")

    monkeypatch.setattr(native, "_build", lambda *args: fail)
    monkeypatch.setattr(native, "_loaded", {})
    model, x = torch.nn.Linear(128, 136), torch.randn(3, 128)
    with torch.no_grad():
        torch.testing.assert_close(fg.compile(model, fg.Backend(compiler="eager", cache=False))(x), model(x))
    assert native.load(torch.float32) is None
