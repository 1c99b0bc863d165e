import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from mocks import Mock, offloaded
from watching import agrees, tensors

import fxgraft as fg
from fxgraft.offload import coverage

ATTENTION = "aten::scaled_dot_product_attention"


def lowered(program, *calls, passes=(), dynamic=False, tolerance=1e-4, **options):
    return agrees(program, *calls, passes=passes, dynamic=dynamic, tolerance=tolerance, lowering=fg.Lowering(**options))


@pytest.mark.parametrize(
    ("op", "program"),
    [
        ("aten::linear", lambda x: F.linear(x, x[0])),
        (F.layer_norm, lambda x: F.layer_norm(x, [4])),
        ("aten::matmul", lambda x: x @ x),
        ("aten::softmax", lambda x: x.softmax(-1)),
        ("aten::einsum", lambda x: torch.einsum("bij,bjk->bik", x, x)),
        ("aten::conv1d", lambda x: F.conv1d(x, x)),
    ],
)
def test_a_preserved_op_stays_one_node(op, program):
    args = tensors((2, 4, 4))
    assert not lowered(program, args).calls(op)
    assert len(lowered(program, args, preserve=[op]).calls(op)) == 1


def test_a_preserved_op_still_has_its_gradient():
    lowered(F.linear, tensors((2, 3, 4), (5, 4), requires_grad=True), preserve=["aten::linear"])


@pytest.mark.parametrize(
    ("op", "gone", "program"),
    [
        ("aten::gelu", "aten::gelu", F.gelu),
        (F.silu, "aten::silu", F.silu),
        ("aten::layer_norm", "aten::native_layer_norm", lambda x: F.layer_norm(x, [4])),
        ("aten::softmax", "aten::_softmax", lambda x: x.softmax(-1)),
        ("aten::addmm", "aten::addmm", lambda x: F.linear(x, x, x[0])),
        ("aten::rms_norm", "aten::rms_norm", lambda x: F.rms_norm(x, [4])),
    ],
)
def test_a_decomposed_op_is_gone(op, gone, program):
    args = tensors((4, 4))
    assert lowered(program, args).calls(gone)
    assert not lowered(program, args, passes=None, decompose=[op]).calls(gone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preserve": ["aten::gelu"], "decompose": [F.gelu]}, "both"),
        ({"decompose": ["aten::mm"]}, "no decomposition"),
        ({"preserve": ["aten::reshape"]}, "cannot be preserved"),
        ({"preserve": [print]}, "dispatcher ops"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        fg.Lowering(**options)


LEFT_PADDED = torch.ones(5, 5, dtype=torch.bool).tril() & (torch.arange(5) >= 2)
VARIANTS = {
    "plain": {},
    "causal": {"is_causal": True},
    "scale": {"scale": 0.3},
    "boolean mask with empty rows": {"attn_mask": LEFT_PADDED},
    "float mask": {"attn_mask": torch.arange(25.0).sin().view(5, 5).masked_fill(~LEFT_PADDED, -math.inf)},
    "grouped heads": {"enable_gqa": True, "is_causal": True},
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_is_one_public_op_or_plain_ops(variant, grad):
    options = VARIANTS[variant]
    heads = 2 if options.get("enable_gqa") else 4
    args = tensors((2, 4, 5, 8), (2, heads, 5, 8), (2, heads, 5, 8), requires_grad=grad)

    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **options)

    if not grad:
        assert len(lowered(program, args).calls(ATTENTION)) == 1
    opened = lowered(program, args, passes=None, decompose=[F.scaled_dot_product_attention])
    assert not [node for module in opened.finals for node in module.graph.nodes if "dot_product" in str(node.target)]
    assert opened.calls("aten::bmm")


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("for_delegate", [False, True])
@pytest.mark.parametrize("mask", [None, VARIANTS["float mask"]["attn_mask"]], ids=["no mask", "mask"])
def test_decomposed_causal_attention_hides_a_later_key_that_is_not_finite(mask, for_delegate, grad):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=True)[..., :3, :]

    q, k, v = tensors(*[(1, 2, 5, 8)] * 3)
    k[..., 3, 0], k[..., 4, 0] = math.inf, math.nan
    delegate = Mock(but=[ATTENTION, "aten::_scaled_dot_product_flash_attention_for_cpu"])
    offload, lowering = fg.Offload(delegate, require_full=True), fg.Lowering(decompose=[ATTENTION])
    backend = fg.Backend(compiler="eager", **{"offload": offload} if for_delegate else {"lowering": lowering})
    expected = program(q.requires_grad_(grad), k, v)
    assert expected.isfinite().all()
    torch.testing.assert_close(torch.compile(program, backend=backend)(q, k, v), expected)


def test_decomposed_attention_serves_every_length():
    def program(q, past, mask):
        k = torch.cat([past, q], -2)
        return F.scaled_dot_product_attention(q, k, k, is_causal=True), F.scaled_dot_product_attention(q, k, k, mask)

    calls = [tensors((2, 4, n, 8), (2, 4, m, 8), (n, n + m)) for n, m in ((6, 5), (7, 3))]
    assert lowered(program, *calls, dynamic=True, decompose=[ATTENTION]).graphs == 1


def test_the_default_rule_does_not_bring_decomposed_attention_back():
    model = tiny.Transformer(layers=1).requires_grad_(False)
    assert lowered(model, tiny.ids(), passes=None).calls(ATTENTION)
    assert not lowered(model, tiny.ids(), passes=None, decompose=[ATTENTION]).calls(ATTENTION)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_fp32_accumulate_widens_half_products_only(dtype):
    def program(x, w):
        return x @ w, F.linear(x, w, w[0]), x @ x.mT

    watch = lowered(program, tensors((2, 3, 8), (8, 8), dtype=dtype), tolerance=3e-2, fp32_accumulate=True)
    products = [node for op in ("aten::mm", "aten::addmm", "aten::bmm") for node in watch.calls(op)]
    assert len(products) == 3
    assert {each.meta["val"].dtype for node in products for each in (node, *node.all_input_nodes)} == {torch.float32}
    assert bool(watch.calls("aten::_to_copy")) == (dtype != torch.float32)


def test_an_op_is_decomposed_for_the_delegate_that_lacks_it():
    args, delegate = tensors((4, 4)), Mock(only=["aten::mul", "aten::sigmoid"])
    assert coverage(offloaded(F.silu, args, delegate=delegate, min_block_size=1).blocks) == 1
    assert fg.graph.find(delegate.compiled[0], "aten::sigmoid")
    (whole,) = offloaded(F.silu, args, delegate=Mock(), min_block_size=1).blocks
    (left,) = offloaded(F.silu, args, delegate=Mock(only=["aten::mul"]), min_block_size=1).blocks
    assert left.delegate is None
    assert fg.graph.find(whole.graph, "aten::silu") and fg.graph.find(left.graph, "aten::silu")


def test_a_backward_op_is_decomposed_for_a_delegate_too():
    args, delegate = tensors(4, requires_grad=True), Mock(but=["aten::silu_backward"])
    assert coverage(offloaded(F.silu, args, delegate=delegate, min_block_size=1).blocks) == 1


def test_a_preserved_op_is_not_decomposed_for_a_delegate():
    delegate, backend = Mock(only=["aten::mul", "aten::sigmoid"]), {"lowering": fg.Lowering(preserve=[F.silu])}
    assert coverage(offloaded(F.silu, tensors(4), delegate=delegate, min_block_size=1, backend=backend).blocks) == 0


def test_a_block_has_no_idle_call_and_no_constant_work():
    def program(x, weight):
        x.cos()
        scale = (torch.arange(4) * 2).float().exp()
        return ((x.clone().double().float() * 1) @ (weight * 2)) * scale

    (block,) = offloaded(program, tensors((2, 4), (4, 4)), delegate=Mock(), min_block_size=1).blocks
    calls = [fg.graph.op_name(node) for node in block.graph.graph.nodes if node.op == "call_function"]
    assert calls == ["aten::mul.Tensor", "aten::mm", "aten::mul.Tensor"]


def test_a_cast_that_rounds_stays():
    args = (torch.tensor([1.001, 2.002]),)
    offloaded(lambda x: x.bfloat16().float() - x, args, delegate=Mock(), min_block_size=1)
