import pytest
import torch
import torch.nn.functional as F
from watching import agrees, tensors

import fxgraft as fg


def expanded(heads):
    batch, count, length, size = heads.shape
    return heads[:, :, None].expand(batch, count, 3, length, size).reshape(batch, 3 * count, length, size)


def step(repeat):
    def program(query, key, keys, values, mask):
        keys[:, :, 2:3], values[:, :, 2:3] = key, -key
        result = F.scaled_dot_product_attention(query, repeat(keys), repeat(values), mask > 0, scale=0.3)
        keys.mul_(2)
        return result

    return program


def call(batch=2):
    return tensors((batch, 6, 1, 8), (batch, 2, 1, 8), (batch, 2, 5, 8), (batch, 2, 5, 8), (batch, 1, 1, 5))


def key_heads(watch):
    (attention,) = watch.calls(F.scaled_dot_product_attention)
    return fg.graph.arguments(attention)["key"].meta["val"].shape[1]


@pytest.mark.parametrize("repeat", [expanded, lambda heads: heads.repeat_interleave(3, 1)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_cache_is_not_copied_to_repeat_its_heads(repeat, batch):
    watch = agrees(step(repeat), call(batch))
    assert key_heads(watch) == 2
    assert not watch.calls("aten::clone")


def test_with_inductor_and_a_dynamic_batch():
    args = call(7)
    for each in args:
        torch._dynamo.mark_dynamic(each, 0)
    assert key_heads(agrees(step(expanded), args, compiler="inductor", dynamic=None)) == 2


def test_heads_in_another_order_stay():
    def tiled(heads):
        return heads[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)

    assert key_heads(agrees(step(tiled), call())) == 6
