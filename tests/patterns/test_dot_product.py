import math

import pytest
import torch
import torch.nn.functional as F
from rewriting import rewritten
from watching import agrees, opaque, tensors

import fxgraft as fg

FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
MINE = fg.Rule(fg.patterns.attention, lambda *args: opaque(fg.patterns.attention(*args)))


def repeated(x):
    return x[:, :2, None].expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8)


def folded(q, k, v, m):
    scores = torch.baddbmm(m.expand(2, 4, 5, 5).flatten(0, 1).sin(), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3)
    return torch.bmm((scores.view(2, 4, 5, 5) + m).softmax(-1).view(8, 5, 5), v.flatten(0, 1))


def folded_by_a_copy(q, k, v, m):
    """Heads that lie inside the positions, as they come from a projection."""
    return folded(*(each.transpose(1, 2).contiguous().sin().transpose(1, 2) for each in (q, k, v)), m)


def by_einsum(q, k, v, m):
    q, k, v = (each.transpose(1, 2).contiguous().sin() for each in (q, k, v))
    return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) * 0.3 + m).softmax(-1), v)


SPELLED = {
    "folded by a copy": folded_by_a_copy,
    "bias taken away": lambda q, k, v, m: (q @ k.mT - m).softmax(-1) @ v,
    "key permuted": lambda q, k, v, m: (q @ k.transpose(1, 2).sin().permute(0, 2, 3, 1) + m).softmax(-1) @ v,
    "einsum with heads inside": by_einsum,
    "bare": lambda q, k, v, m: (q @ k.mT).softmax(-1) @ v,
    "scale after": lambda q, k, v, m: (q @ k.transpose(2, 3) * 0.3 + m).softmax(3) @ v,
    "divided": lambda q, k, v, m: (m + q @ k.mT / math.sqrt(8)).softmax(-1) @ v,
    "scale before": lambda q, k, v, m: ((q * 0.3) @ k.mT + m).softmax(-1) @ v,
    "scale on both": lambda q, k, v, m: ((q * 0.5) @ (k * 0.5).mT).softmax(-1) @ v,
    "scale on the turned key": lambda q, k, v, m: (q @ (k.mT / 3)).softmax(-1) @ v,
    "scale after the mask": lambda q, k, v, m: ((q @ k.mT + m) * 0.3).softmax(-1) @ v,
    "many masks": lambda q, k, v, m: (q @ k.mT + m + m[0].cos() + m[0, 0, 0] + m.sin()).softmax(-1) @ v,
    "filled": lambda q, k, v, m: (q @ k.mT + m).masked_fill(FUTURE, -math.inf).softmax(-1) @ v,
    "filled with -1e9": lambda q, k, v, m: (q @ k.mT).masked_fill(FUTURE, -1e9).softmax(-1) @ v,
    "plus nothing": lambda q, k, v, m: (q @ k.mT + 0 + m).softmax(-1) @ v,
    "floored": lambda q, k, v, m: torch.max(q @ k.mT + m, torch.tensor(torch.finfo(q.dtype).min)).softmax(-1) @ v,
    "clamped": lambda q, k, v, m: (q @ k.mT + m).clamp(min=torch.finfo(q.dtype).min).softmax(-1) @ v,
    "learned scale": lambda q, k, v, m: ((q @ k.mT + m) * m[0, 0, 0, 0].tanh()).softmax(-1) @ v,
    "where": lambda q, k, v, m: torch.where(~FUTURE, q @ k.mT, torch.finfo(q.dtype).min).softmax(-1) @ v,
    "wide softmax": lambda q, k, v, m: (
        F.dropout((q @ k.mT).softmax(-1, dtype=torch.float32).to(q.dtype), training=False) @ v
    ),
    "repeated heads": lambda q, k, v, m: (q @ repeated(k).mT + m).softmax(-1) @ repeated(v),
    "interleaved heads": lambda q, k, v, m: (
        (q @ k[:, :2].repeat_interleave(2, 1).mT).softmax(-1) @ v[:, :2].repeat_interleave(2, 1)
    ),
    "tiled heads": lambda q, k, v, m: (q @ k[:, :2].repeat(1, 2, 1, 1).mT).softmax(-1) @ v,
    "one shared head": lambda q, k, v, m: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "einsum": lambda q, k, v, m: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "no batch": lambda q, k, v, m: (q[0] @ k[0].mT + m[0]).softmax(-1) @ v[0],
    "no heads": lambda q, k, v, m: (q[0, 0] @ k[0, 0].t()).softmax(-1) @ v[0, 0],
    "one query": lambda q, k, v, m: (q[:, :, :1] @ repeated(k).mT * 0.3).softmax(-1) @ repeated(v),
    "folded": folded,
}


def inputs(dtype=torch.float32):
    return tensors((2, 4, 5, 8), (2, 4, 5, 8), (2, 4, 5, 8), (2, 1, 5, 5), dtype=dtype)


@pytest.mark.parametrize("name", SPELLED)
def test_spelled_out(name):
    watch = agrees(SPELLED[name], inputs(), passes=None)
    assert watch.count == len(watch.calls(F.scaled_dot_product_attention)) == 1, watch.reasons
    assert not watch.calls(["aten::bmm", "aten::mm", "aten::_softmax"])
    assert agrees(SPELLED[name], inputs(torch.bfloat16), passes=[MINE], tolerance=0.1).count == 1


def test_repeated_heads_are_not_copied():
    (call,) = agrees(SPELLED["repeated heads"], inputs(), passes=None).calls(F.scaled_dot_product_attention)
    assert [each.meta["val"].shape[1] for each in call.args[:3]] == [4, 2, 2]


@pytest.mark.parametrize(
    "program",
    [
        lambda q, k, v, m: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, m: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v, m: (q @ k.mT).tanh().softmax(-1) @ v,
        lambda q, k, v, m: (q @ k.mT).masked_fill(FUTURE, -5.0).softmax(-1) @ v,
        lambda q, k, v, m: (lambda weights: (weights @ v, weights))((q @ k.mT).softmax(-1)),
    ],
)
def test_what_the_fused_op_cannot_do(program):
    assert agrees(program, inputs(), passes=None).count == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
@pytest.mark.parametrize("lowest", ["-inf", "min"])
def test_rows_that_are_masked_wholly(dtype, tolerance, lowest):
    q, k, v, _ = inputs(dtype)
    padding = torch.tensor([[1, 1, 0, 0, 0], [0] * 5], dtype=torch.bool)[:, None, None]
    mask = torch.zeros(2, 1, 5, 5, dtype=dtype).masked_fill(
        FUTURE | padding, -math.inf if lowest == "-inf" else torch.finfo(dtype).min
    )
    assert SPELLED["scale after"](q, k, v, mask).isnan().any() == (lowest == "-inf")
    assert agrees(SPELLED["scale after"], (q, k, v, mask), passes=None, tolerance=tolerance).count == 1


@pytest.mark.parametrize(
    "program",
    [
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v),
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m, scale=0.3),
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, FUTURE),
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_a_users_kernel_takes_the_fused_ops_place(program, trained):
    q, *rest = inputs()
    args = q.requires_grad_(trained), *rest
    assert agrees(program, args, passes=[MINE]).count == 1
    assert agrees(program, args, passes=None).count == 0


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_dynamic_lengths(compiler):
    calls = [tensors((2, 4, n, 8), (2, 4, n + 3, 8), (2, 4, n + 3, 8), (2, 1, n, n + 3)) for n in (3, 7)]
    watch = agrees(SPELLED["scale after"], *calls, passes=None, dynamic=True, compiler=compiler)
    assert (watch.graphs, watch.count) == (1, 1), watch.reasons


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (lambda q, k: (q @ k.mT / 30).tanh() * 30, "pass through aten::tanh"),
        (lambda q, k: (q @ k.mT).masked_fill(FUTURE, -5.0), "sets scores to -5.0"),
    ],
)
def test_a_step_that_attention_lacks_is_named(scores, reason):
    watch = agrees(lambda q, k, v, m: scores(q, k).softmax(-1) @ v, inputs(), passes=None)
    assert not watch.count
    assert reason in watch.reasons


def test_a_mild_fill_beside_a_mask_is_left_alone():
    def program(q, k, v, m):
        return [(q @ k.mT).masked_fill(FUTURE, fill).softmax(-1) @ v for fill in (-math.inf, -1.0)]

    assert agrees(program, inputs(), passes=None).count == 1


COVERED_ROWS = {
    "added in float32": lambda s, m: s.float() + m,
    "added in half precision": lambda s, m: s + m * 5,
    "filled, then scaled": lambda s, m: s.masked_fill(m < 0, torch.finfo(s.dtype).min) * 0.125,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("names", [*([each] for each in COVERED_ROWS), list(COVERED_ROWS)], ids=str)
def test_a_covered_row_is_as_the_sites_own_dtype_makes_it(names, dtype):
    def program(q, k, v, m):
        return [COVERED_ROWS[name](q @ k.mT * 0.3, m).softmax(-1).to(dtype) @ v for name in names]

    mask = torch.zeros(5, 5, dtype=dtype)
    mask[:2] = -1e4
    assert agrees(program, (*inputs(dtype)[:3], mask), passes=None, tolerance=5e-2).count == len(names)


def test_large_scores_do_not_show_through_a_fill():
    def program(q, k, v, m):
        return (q @ k.mT * 50).masked_fill(torch.arange(5)[:, None] < 2, -1e9).softmax(-1) @ v

    assert agrees(program, inputs(), passes=None).count == 1


@pytest.mark.parametrize("length", [5, 16, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_query_of_nan_stays_nan(length, dtype):
    q, k, v = tensors(*[(1, 2, length, 8)] * 3, dtype=dtype)
    q[:, :, 1] = math.nan
    assert agrees(SPELLED["bare"], (q, k, v, None), passes=None, tolerance=0.1).count == 1


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_scale_that_comes_from_a_dynamic_size(compiler):
    def program(q, k, v):
        return (q @ k.mT / math.sqrt(k.size(-1))).softmax(-1) @ v

    calls = [tensors(*[(2, 3, 5, size)] * 3) for size in (8, 12)]
    watch = agrees(program, *calls, passes=None, dynamic=True, compiler=compiler)
    assert (watch.graphs, watch.count) == (1, 1), watch.reasons


def test_wide_queries_and_keys_are_not_rounded_to_the_values_dtype():
    q, k, v, _ = inputs()
    args = q, k + 100, v.bfloat16(), None
    watch = agrees(lambda q, k, v, m: (q @ k.mT).softmax(-1).to(v.dtype) @ v, args, passes=None, tolerance=2e-2)
    assert watch.count == 1


def scalar(value, like):
    return torch.full((), value, dtype=like.dtype)


def safely(scores):
    return torch.ops.aten._safe_softmax(scores, -1)


WEIGHTS = {
    "filled with a constant tensor": lambda q, k, m: (
        (q @ k.mT / 3).masked_fill((m[:, :, :1] > 1).expand(2, 4, 5, 5), scalar(-math.inf, q)).softmax(-1)
    ),
    "filled with an input": lambda q, k, m: torch.where(FUTURE, m[0, 0, 0, 0] - 1e4, q @ k.mT).softmax(-1),
    "divided by a constant tensor": lambda q, k, m: (
        torch.where(~FUTURE, q @ k.mT / scalar(3, q), scalar(torch.finfo(q.dtype).min, q)) + m
    ).softmax(-1),
    "divided before, idle dropout": lambda q, k, m: torch.dropout((q / 3 @ k.mT).float().softmax(-1), 0.0, True),
    "rounded after the mask": lambda q, k, m: (q @ k.mT + m.float()).type_as(q).float().softmax(-1),
    "safe softmax": lambda q, k, m: safely((q * 0.6) @ (k.mT * 0.6)),
    "safe softmax with a mask": lambda q, k, m: safely((q * 0.6) @ (k.mT * 0.6) + m),
    "negative scale": lambda q, k, m: (q @ k.mT * -0.3 + m).softmax(-1),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_steps_that_inductor_knows(name):
    def program(q, k, v, m):
        return WEIGHTS[name](q, k, m).to(v.dtype) @ v

    args = inputs(torch.float16)
    fused, watch = rewritten(program, args, fg.default_rules())
    assert watch.count == len(watch.calls(F.scaled_dot_product_attention)) == 1, watch.reasons
    torch.testing.assert_close(fused(*args), program(*args), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("trained", [False, True])
def test_heads_that_are_repeated_for_the_fused_op_arrive_unrepeated(trained):
    heads = set()

    def when(query, key, value, mask, scale):
        heads.add((key.shape[1], value.shape[1]))
        return True

    def program(q, k, v, m):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), m)

    rule = fg.Rule(fg.patterns.attention, MINE.replacement, when=when)
    heads.clear()
    q, *rest = inputs()
    assert agrees(program, (q.requires_grad_(trained), *rest), passes=[rule]).count == 1
    assert heads == {(2, 2)}


def test_a_fill_cuts_no_offloaded_block():
    class Aten:
        def supports(self, node):
            return getattr(node.target, "namespace", None) == "aten"

        def compile(self, graph_module, example_inputs):
            return graph_module

    def program(q, k, v, m):
        return SPELLED["filled"](q.sin(), k, v, m).cos()

    watch = agrees(program, inputs(), passes=None, offload=fg.Offload(Aten(), min_block_size=1))
    assert len(watch.blocks) == 1
    assert "a delegate gets only torch's ops" in watch.reasons
