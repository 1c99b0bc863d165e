"""What the default attention rule hands torch's op on a GPU, seen on fake CUDA tensors."""

import pytest
import torch
import torch.nn.functional as F
from rewriting import rewritten
from torch import bfloat16, float32

import fxgraft as fg
from fxgraft._torch import fakes


def grouped(query, key, value, mask=None):
    key, value = (heads.unsqueeze(2).expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8) for heads in (key, value))
    scores = query @ key.mT * 0.3
    if mask is not None:
        scores = scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).to(value.dtype) @ value


@pytest.mark.parametrize(
    ("dtype", "mask", "computed_in", "key_heads"),
    [
        (bfloat16, bfloat16, bfloat16, 4),
        (bfloat16, torch.bool, bfloat16, 4),
        (bfloat16, float32, float32, 4),
        (bfloat16, None, bfloat16, 2),
        (float32, None, float32, 4),
    ],
)
def test_the_call_suits_a_fused_kernel(dtype, mask, computed_in, key_heads):
    with fakes.new_mode():
        args = [torch.empty(2, heads, 5, 8, dtype=dtype, device="cuda") for heads in (4, 2, 2)]
        args += [torch.empty(2, 1, 5, 5, dtype=mask, device="cuda")] if mask else []
    _, watch = rewritten(grouped, args, fg.default_rules())
    assert watch.count == 1, watch.reasons
    (call,) = watch.calls(F.scaled_dot_product_attention)
    given = fg.graph.arguments(call)
    assert {node.meta["val"].dtype for node in call.all_input_nodes} == {computed_in}
    assert (given["key"].meta["val"].shape[1], given["enable_gqa"]) == (key_heads, key_heads == 2)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_what_a_gpu_is_handed_means_the_same(dtype, monkeypatch):
    """The rule's replacement runs here on real tensors that say they are not on a CPU."""
    query, key, value = (torch.randn(2, heads, 5, 8).to(dtype) for heads in (4, 2, 2))
    mask = torch.zeros(5, 5, dtype=dtype).masked_fill(torch.ones(5, 5).triu(-1).bool(), torch.finfo(dtype).min)
    (rule,) = (rule for rule in fg.default_rules() if rule.name == "attention")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    result = rule.replacement(query, key, value, mask, 0.3)
    torch.testing.assert_close(
        result, grouped(query, key, value, mask), rtol=0, atol=1e-3 if dtype == float32 else 0.05
    )
