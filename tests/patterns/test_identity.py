"""A seeded sweep: each default rule, and a user's rule on the same pattern, against the model's own ops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, float16, float32, float64, int8
from watching import Watch, barrier

import fxgraft as fg
from fxgraft._torch import fakes
from fxgraft._torch.tracing import trace
from fxgraft.lower.dialects import DEFAULT
from fxgraft.rewrite import name_passes, run_passes

INF, NAN = math.inf, math.nan
LENGTH = 20
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def rewritten(program, args, rules):
    """Lower a program without Dynamo, which would be most of the sweep's time, and run the rules on it."""
    mode, watch = fakes.new_mode(), Watch()
    module = trace(program, [fakes.fresh(arg, mode) for arg in args], mode, DEFAULT).module
    run_passes(name_passes(rules), module.graph, watch)
    module.recompile()
    return (lambda *values: module(*values)[0]), watch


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
    "where, then added": lambda s, padding, future: plain(added(padding, torch.where(~future, s, lowest(s)), lowest(s))),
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


@pytest.mark.parametrize("dtype", [float32, float64, bfloat16, float16], ids=str)
@pytest.mark.parametrize("name", WEIGHTS)
def test_attention(name, dtype):
    program, calls = attention(WEIGHTS[name]), list(attention_inputs(dtype, name not in ADDED))
    for rules in [fg.default_rules(), opaque(fg.patterns.attention)][: 1 + (dtype == float32)]:
        fused, watch = rewritten(program, calls[0][1], rules)
        assert watch.sites == {"attention": 1}, watch.reasons
        for label, args in calls:
            coarsest = float32 if dtype == float64 and name == "filled, then added" else dtype
            assert_same(fused(*args), program(*args), coarsest, label)


@pytest.mark.parametrize("name", [name for name in WEIGHTS if name not in ADDED and "mild" not in name])
def test_ordinary_values_keep_the_kernels_result(name):
    """A kernel that is wrong on purpose shows where its result stands, even in rows that are masked wholly."""
    wrong = fg.Rule(fg.patterns.attention, lambda *args: fg.patterns.attention(*args) + 1)
    program, (_, args) = attention(WEIGHTS[name]), next(attention_inputs(float32, True))
    fused, _ = rewritten(program, args, [wrong])
    assert_same(fused(*args)[..., 4:, :], program(*args)[..., 4:, :] + 1, float32, name)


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
    args = q, k + 1e-2 * (stored == float32) * 10, v, torch.tensor(0.01)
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
    if dtype.is_floating_point:
        yield from ((str(value), changed(x, (1, 2), value)) for value in (NAN, INF, -INF))
    if inner.itemsize >= 4 and dtype.is_floating_point:
        yield from ((f"times {size}", x * size) for size in (1e-4, 1e3))
    if inner == float64 and dtype == float32:
        yield from (("far from zero", x + 1e6), ("squares beyond float32", x * 1e30))


@pytest.mark.parametrize(
    "dtypes",  # Of the input, the weight, the bias, the computation and the result.
    [
        *(widths(*[dtype] * 5) for dtype in (float32, float64, bfloat16)),
        widths(float16, float16, float16, float32, float16),
        widths(bfloat16, float32, float32, float32, float32),
        widths(bfloat16, bfloat16, float32, float32, float32),
        widths(float32, float32, float32, float64, float32),
        widths(int8, float32, float32, float32, float32),
    ],
)
@pytest.mark.parametrize("function", [rms_norm, layer_norm, gelu_tanh])
def test_norms_and_gelu(function, dtypes):
    stored, weight, bias, inner, result = dtypes

    def program(x, weight, bias):
        return function(x, weight, bias, inner).to(result)

    default, mine = fg.default_rules(), opaque(getattr(fg.patterns, function.__name__))
    for rules, shape in [(default, (8,)), (default, (6, 1)), (mine, (8,))]:
        if function is gelu_tanh and shape != (8,):
            continue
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
    assert "for real floating point" in watch.reasons or watch.sites == {"layer_norm": 1}
    assert_same(fused(*args), program(*args), complex64, str(dtypes))


def test_the_default_eps_is_that_of_the_dtype_which_the_model_norms_in():
    def program(x, weight):
        return F.rms_norm(x.double(), (8,), weight.double()).float()

    args = random(3, 8, dtype=float32, size=1e-5), random(8, dtype=float32)
    fused, watch = rewritten(program, args, opaque(fg.patterns.rms_norm))
    assert watch.count == 1
    assert_same(fused(*args), program(*args), float32, "small values")
