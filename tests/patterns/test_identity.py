"""A seeded sweep: each default rule, and a user's rule on the same pattern, against the model's own ops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from rewriting import rewritten
from torch import bfloat16, complex64, float16, float32, float64, int8
from watching import barrier

import fxgraft as fg

INF, NAN = math.inf, math.nan
LENGTH = 20
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def opaque(pattern):
    return [fg.Rule(pattern, lambda *args: barrier(pattern(*args)))]


def random(*shape, dtype, size=1.0):
    return (torch.randn(shape, dtype=dtype if dtype.is_complex else float64) * size).to(dtype)


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def assert_same(got, want, dtype, label):
    """Equal but for rounding to `dtype`, with each NaN and infinity in its place."""
    tolerance = {float64: 1e-9, float32: 1e-4, complex64: 1e-4, float16: 2e-2, bfloat16: 0.12}[dtype]
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def lowest(scores):
    return torch.finfo(scores.dtype).min


def added(flags, scores, value):
    return scores + torch.zeros(flags.shape, dtype=scores.dtype).masked_fill(flags, value)


def plain(scores):
    return scores.softmax(-1)


def safe(scores):
    return torch.ops.aten._safe_softmax(scores, -1)


WEIGHTS = {
    "no mask": lambda s, padding, future: plain(s),
    "added -inf": lambda s, padding, future: plain(added(padding | future, s, -INF)),
    "added minimum": lambda s, padding, future: plain(added(padding | future, s, lowest(s))),
    "filled with -inf": lambda s, padding, future: plain(s.masked_fill(padding | future, -INF)),
    "filled with the minimum": lambda s, padding, future: plain(s.masked_fill(padding, lowest(s))),
    "filled, then added": lambda s, padding, future: plain(added(future, s.float().masked_fill(padding, -1e9), -INF)),
    "where, then added": lambda s, padding, future: plain(
        added(padding, torch.where(~future, s, lowest(s)), lowest(s))
    ),
    "filled twice, then scaled": lambda s, padding, future: plain(
        s.masked_fill(padding, lowest(s)).masked_fill(future, -INF) * 0.5
    ),
    "filled with a mild tensor": lambda s, padding, future: plain(s.masked_fill(padding, -future.sum() / 64)),
    "floored": lambda s, padding, future: plain(added(padding | future, s, -INF).clamp(min=lowest(s))),
    "safe softmax": lambda s, padding, future: safe(added(padding | future, s, -INF)),
}
ADDED = ("no mask", "added -inf", "added minimum")


def attention_inputs(dtype, selects):
    """Yield a label and arguments: each kind of padding, with each edge value in a masked or a visible place."""
    q, k, v = (random(2, heads, LENGTH, 8, dtype=dtype) for heads in (4, 2, 2))
    positions = torch.arange(LENGTH)
    paddings = {"left": positions < 4, "right": positions >= 15, "whole": positions >= 0, "no": positions < 0}
    # Where a model adds its mask, a score that overflows half precision is no part of what it means.
    huge = [1e4, torch.finfo(dtype).max] if selects else []
    for name, flags in paddings.items():
        padding = torch.stack([flags, paddings["no"]])[:, None, None]
        yield f"{name} padding", (q, k, v, padding, FUTURE)
        yield f"{name} padding, no values", (q, k, v * 0, padding, FUTURE)
        if dtype.itemsize > 2:
            yield f"{name} padding, large scores", (q * 5, k * 5, v, padding, FUTURE)
            yield f"{name} padding, scores below a fill", (q.abs() * 1e6, k.abs() * -1e6, v, padding, FUTURE)
        for value, position in itertools.product([NAN, INF, -INF, *huge], [0, LENGTH - 1]):
            label, index = f"{name} padding, {value} at {position} of the", (0, slice(None), position, 3)
            yield f"{label} key", (q, changed(k, index, value), v, padding, FUTURE)
            yield f"{label} query", (changed(q, index, value), k, v, padding, FUTURE)
        yield f"{name} padding, NaN in a value", (q, k, changed(v, (0, 0, 0, 0), NAN), padding, FUTURE)


def attention(weights):
    def program(q, k, v, padding, future):
        k, v = (heads.repeat_interleave(2, 1) for heads in (k, v))
        return weights(q @ k.mT * 0.25, padding, future).to(v.dtype) @ v

    return program


DTYPES = [float32, float16, bfloat16, float64]
EVERY_DTYPE = ("added minimum", "filled, then added")
CASES = [(name, dtype, False) for name in EVERY_DTYPE for dtype in DTYPES]
CASES += [(name, dtype, False) for name, dtype in zip(WEIGHTS, itertools.cycle(DTYPES)) if name not in EVERY_DTYPE]
CASES += [("added -inf", float32, False), ("no mask", bfloat16, False), ("filled, then added", float32, True)]


@pytest.mark.parametrize(("name", "dtype", "mine"), CASES, ids=str)
def test_attention(name, dtype, mine):
    program, calls = attention(WEIGHTS[name]), list(attention_inputs(dtype, name not in ADDED))
    fused, watch = rewritten(program, calls[0][1], opaque(fg.patterns.attention) if mine else fg.default_rules())
    assert watch.sites == {"attention": 1}, watch.reasons
    for label, args in calls:
        if (name, dtype) == ("added minimum", float16) and "inf at 0 of the key" in label:
            continue  # The first row is left with masked scores alone, and is made of how float16 rounds those.
        coarsest = float32 if (name, dtype) == ("filled, then added", float64) else dtype
        assert_same(fused(*args), program(*args), coarsest, label)


@pytest.mark.parametrize("name", ["filled with the minimum", "where, then added", "floored"])
def test_ordinary_values_keep_the_kernels_result(name):
    """A kernel that is wrong on purpose shows where its result stands, even in rows that are masked wholly."""
    wrong = fg.Rule(fg.patterns.attention, lambda *args: fg.patterns.attention(*args) + 1)
    program, (_, args) = attention(WEIGHTS[name]), next(attention_inputs(float32, True))
    fused, _ = rewritten(program, args, [wrong])
    assert_same(fused(*args), program(*args) + 1, float32, name)


def test_a_scale_that_keeps_the_product_in_range_stays_ahead_of_it():
    def program(q, k, v):
        return ((q * 1e-20) @ (k * 1e-20).mT).softmax(-1) @ v

    args = [random(2, 2, 6, 8, dtype=float32, size=size) for size in (1e20, 1e20, 1)]
    fused, watch = rewritten(program, args, fg.default_rules())
    assert watch.count == 1
    assert_same(fused(*args), program(*args), float32, "large queries and keys")


def widths(*dtypes):
    return pytest.param(dtypes, id="-".join(str(dtype).removeprefix("torch.") for dtype in dtypes))


@pytest.mark.parametrize("dtypes", [widths(float16, float32), widths(float16, float16), widths(float32, float64)])
@pytest.mark.parametrize("mine", [False, True])
def test_attention_is_as_wide_as_the_model_asks(dtypes, mine):
    stored, computed = dtypes

    def program(q, k, v, temperature):
        scores = q.to(computed) @ k.to(computed).mT / temperature
        return (scores.softmax(-1) @ v.to(computed)).to(stored)

    q, k, v = (random(2, 2, 6, 8, dtype=stored, size=size) for size in (1000, 1e-5, 1))
    shift = 1.0 if computed == float64 else 0.0  # It changes no weight, but costs the scores some digits.
    args = q, k + shift, v, torch.tensor(0.01)
    fused, watch = rewritten(program, args, opaque(fg.patterns.attention) if mine else fg.default_rules())
    assert watch.count == 1, watch.reasons
    assert_same(fused(*args), program(*args), stored, "a small temperature")


def rms_norm(x, weight, bias, inner):
    return x * torch.rsqrt(x.to(inner).square().mean(-1, keepdim=True) + 1e-6) * weight


def layer_norm(x, weight, bias, inner):
    centred = x.to(inner) - x.to(inner).mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def gelu_tanh(x, weight, bias, inner):
    x = x.to(inner)
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


def row_inputs(dtype, inner):
    x = random(6, 8, dtype=dtype, size=4)
    yield "ordinary", x
    yield "zeros", x * 0
    yield from ((str(value), changed(x, (1, 2), value)) for value in (NAN, INF, -INF))
    if inner.itemsize >= 4:
        yield from ((f"times {size}", x * size) for size in (1e-4, 1e3))
    if inner == float64 and dtype == float32:
        yield from (("far from zero", x + 1e6), ("squares beyond float32", x * 1e30))


@pytest.mark.parametrize(
    "dtypes",  # Of the input, the weight, the bias, the computation and the result.
    [
        *(widths(*[dtype] * 5) for dtype in (float32, float64, bfloat16)),
        widths(float16, float16, float16, float32, float16),
        widths(bfloat16, float32, bfloat16, float32, float32),
        widths(float32, float32, float32, float64, float32),
    ],
)
@pytest.mark.parametrize("function", [rms_norm, layer_norm, gelu_tanh])
def test_norms_and_gelu(function, dtypes):
    stored, weight, bias, inner, result = dtypes

    def program(x, weight, bias):
        return function(x, weight, bias, inner).to(result)

    default, mine = fg.default_rules(), opaque(getattr(fg.patterns, function.__name__))
    trials = [(default, (8,)), (mine, (8,)), (default, (6, 1))]
    for rules, shape in trials[: 1 if len(set(dtypes)) == 1 else 2 if function is gelu_tanh else 3]:
        parameters, calls = (random(*shape, dtype=weight), random(*shape, dtype=bias)), list(row_inputs(stored, inner))
        fused, watch = rewritten(program, (calls[0][1], *parameters), rules)
        assert watch.sites == {function.__name__: 1}, watch.reasons
        for label, x in calls:
            assert_same(fused(x, *parameters), program(x, *parameters), result, label)


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (gelu_tanh, (complex64, float32, float32)),
        (gelu_tanh, (int8, float32, float32)),
        (rms_norm, (complex64, float32, float32)),
        (rms_norm, (float32, complex64, float32)),
        (layer_norm, (complex64, float32, float32)),
        (layer_norm, (float32, float32, complex64)),
    ],
)
def test_integers_and_complex_numbers_are_refused(function, dtypes):
    def program(x, weight, bias):
        return function(x, weight, bias, x.dtype)

    args = [random(*shape, dtype=dtype, size=4) for shape, dtype in zip([(6, 8), (8,), (8,)], dtypes, strict=True)]
    fused, watch = rewritten(program, args, fg.default_rules())
    assert (
        "for real floating point" in watch.reasons or dtypes[2] == complex64
    )  # There the bias stays outside the site.
    assert_same(fused(*args), program(*args), complex64, str(dtypes))


def test_the_default_eps_is_that_of_the_dtype_which_the_model_norms_in():
    def program(x, weight):
        return F.rms_norm(x.double(), (8,), weight.double()).float()

    args = random(3, 8, dtype=float32, size=1e-5), random(8, dtype=float32)
    fused, watch = rewritten(program, args, opaque(fg.patterns.rms_norm))
    assert watch.count == 1
    assert_same(fused(*args), program(*args), float32, "small values")


class Hard(torch.nn.Module):
    """One of each kind of site that a rule could get wrong."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(8)) for _ in range(2))

    def forward(self, q, k, v, padding, temperature):
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        scores = (q @ k.mT).masked_fill(padding, -1e9)
        half = (v * 1000).half().float() @ (v * 1e-5).half().float().mT / temperature
        return (
            added(future, scores, -INF).softmax(-1) @ v,
            (half.softmax(-1) @ v.half().float()).half(),
            layer_norm(v + 1e6, self.weight, self.bias, float64).float(),
            rms_norm(v.bfloat16(), self.weight.expand(2, 1, 8), None, float32),
            gelu_tanh(torch.complex(v, v / 2) / 8, None, None, complex64),
        )


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_with_default_settings_at_several_sizes():
    model = Hard().requires_grad_(False)
    compiled = fg.compile(model)
    for length, garbage in [(6, 1.0), (9, 1.0), (20, NAN)]:
        q, k, v = (random(1, 2, length, 8, dtype=float32, size=3) for _ in range(3))
        args = q, changed(k, (..., 0, 0), garbage), v, torch.arange(length) < 3, torch.tensor(0.01)
        for index, (got, want) in enumerate(zip(compiled(*args), model(*args), strict=True)):
            assert_same(got, want, want.dtype, f"output {index} at length {length}")
