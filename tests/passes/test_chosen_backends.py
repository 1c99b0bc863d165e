import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from watching import agrees, opaque, tensors

import fxgraft as fg

FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"


def attend(x):
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


def by_math(x):
    """Only the math backend's strides allow this view."""
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x).view(-1, 8).view(x.shape)


class Layer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.first, self.second = mix, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.second(self.mix(self.first(x).tanh()).reshape(x.shape).sin())


def test_each_call_gets_the_backend_that_was_chosen_for_it():
    def program(x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            flash = attend(x)
        return by_math(x), flash, attend(x.sin())

    watch = agrees(program, tensors((2, 6, 4, 8)), passes=None)
    assert [len(watch.calls(op)) for op in ("aten::_softmax", FLASH, F.scaled_dot_product_attention)] == [1, 1, 1]
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


@pytest.mark.parametrize("inside", [False, True])
def test_in_and_around_repeated_layers(inside):
    layers = nn.Sequential(*(Layer(by_math if inside else attend) for _ in range(3))).requires_grad_(False)

    def around(x):
        with sdpa_kernel(SDPBackend.MATH):
            return layers(x)

    watch = agrees(layers if inside else around, tensors((2, 6, 4, 8)), passes=None)
    assert len(watch.calls("aten::_softmax")) == 3


@pytest.mark.parametrize("trained", [False, True])
def test_only_a_users_rule_takes_the_math_backends_place(trained):
    args = tensors((2, 6, 4, 8), requires_grad=trained)
    mine = fg.Rule(fg.patterns.attention, lambda *args: opaque(fg.patterns.attention(*args)))
    assert [agrees(by_math, args, passes=passes).count for passes in (None, [mine])] == [0, 1]


def test_with_default_settings_inductor_does_not_fuse_it_again():
    compiled = fg.compile(by_math)
    for length in (6, 9):
        (x,) = tensors((2, length, 4, 8))
        torch.testing.assert_close(compiled(x), by_math(x))
    with torch.profiler.profile() as profile:
        compiled(x)
    names = {event.name for event in profile.events()}
    assert "aten::bmm" in names and FLASH not in names
