import pytest
import torch
import torch.nn.functional as F
from testing.small_model import innocents, rms_norm
from torch import Tensor

import fxgraft as fg

RIGHT = [innocents()[0], *(rule for rule in fg.default_rules() if rule.name in ("rms_norm", "attention"))]


@pytest.mark.parametrize("rule", RIGHT, ids=lambda rule: rule.name)
def test_right_rules_pass(rule):
    state = torch.get_rng_state()
    assert fg.check_rule(rule).failures == []
    assert torch.equal(state, torch.get_rng_state())


def ignores_strides(gate, up):
    return F.silu(gate.as_strided(gate.shape, torch.empty(gate.shape).stride())) * up


def first_columns(gate, up):
    result = F.silu(gate) * up
    result[..., 512:] = 0
    return result


KERNELS = {
    "bfloat16": lambda gate, up: F.silu(gate) * up * (1.1 if gate.dtype == torch.bfloat16 else 1),
    "strides": ignores_strides,
    "1100": first_columns,
    "a NaN": lambda gate, up: (F.silu(gate) * up).masked_fill(gate.isnan(), 0),
    "large values": lambda gate, up: F.silu(gate.clamp(max=30)) * up,
    r"\[2, 3, ": lambda gate, up: F.silu(gate) * (up if up.dim() < 4 else up.flip(0)),
}


@pytest.mark.parametrize("saying", KERNELS)
def test_a_kernel_that_is_wrong_only_sometimes(saying):
    @fg.op("sometimes::swiglu")
    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    swiglu.kernel("cpu")(KERNELS[saying])
    with pytest.raises(AssertionError, match=saying):
        fg.check_rule(fg.Rule(fg.patterns.swiglu, swiglu)).assert_ok()


def test_a_constant_that_is_fixed():
    eps = fg.patterns.rms_norm.example[2]
    assert not fg.check_rule(fg.Rule(fg.patterns.rms_norm, lambda x, weight, _: rms_norm(x, weight, eps))).ok


def test_what_when_refuses_is_not_tried():
    def in_float32(x):
        return (x.float().exp() * 2).to(x.dtype)

    def rule(when):
        return fg.Rule(lambda x: x.exp() * 2, in_float32, when=when)

    assert "float64" in fg.check_rule(rule(None)).failures[0]
    assert fg.check_rule(rule(lambda x: x.dtype == torch.float32)).ok
    assert "was not tried" in fg.check_rule(rule(lambda x: False)).failures[0]


def test_a_lost_write():
    def pattern(total, x):
        return total.add_(x.exp()) * 2

    assert not fg.check_rule(fg.Rule(pattern, lambda total, x: (total + x.exp()) * 2)).ok
    assert fg.check_rule(fg.Rule(pattern, lambda total, x: total.copy_(total + x.exp()) * 2)).ok


def test_only_a_rule_is_taken():
    with pytest.raises(TypeError, match=r"fg\.Rule"):
        fg.check_rule(rms_norm)


@pytest.mark.parametrize(
    ("pattern", "replacement", "saying"),
    [
        ("attention", lambda q, k, v, m, s: F.scaled_dot_product_attention(q, k, v, m, scale=s), "a row of -inf"),
        ("linear", lambda x, weight, bias: F.linear(x, weight, bias) * (1 + (bias is None)), "None"),
    ],
)
def test_a_wholly_masked_row_and_a_missing_bias_are_tried(pattern, replacement, saying):
    assert saying in str(fg.check_rule(fg.Rule(getattr(fg.patterns, pattern), replacement)))
