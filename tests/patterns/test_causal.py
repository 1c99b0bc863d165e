import math

import pytest
import torch
import torch.nn.functional as F
from rewriting import rewritten
from watching import agrees, tensors

import fxgraft as fg

LOWEST = torch.finfo(torch.float32).min


@fg.op("causal::flash")
def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    return fg.patterns.causal_attention(query, key, value, scale)


RULE = fg.Rule(fg.patterns.causal_attention, flash)


def distance(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def written_in_place(n):
    mask, positions = torch.full((n, n), LOWEST), torch.arange(n)
    return mask.masked_fill_(positions < (positions + 1).view(n, 1), 0)[None, None].expand(2, 1, n, n)


def one_packed_sequence(n):
    positions = torch.ones(n, dtype=torch.long).cumsum(0) - 1
    sequence = (positions.diff(prepend=positions[:1] - 1) != 1).cumsum(0)
    rows, columns = torch.arange(n)[:, None], torch.arange(n)[None]
    return (positions[columns] <= positions[rows]) & (sequence[rows] == sequence[columns])


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def spelled(mask):
    return lambda q, k, v: mask(q @ repeated(k).mT * 0.3, q.shape[2]).softmax(-1) @ repeated(v)


def fused(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask(q.shape[2]))


CAUSAL = {
    "is_causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    "tril": fused(lambda n: torch.ones(n, n, dtype=torch.bool).tril()),
    "packed": fused(one_packed_sequence),
    "in place": fused(written_in_place),
    "filled": spelled(lambda s, n: s.masked_fill(torch.ones(n, n).tril() == 0, -math.inf)),
    "kept": spelled(lambda s, n: torch.where(distance(n) >= 0, s, torch.tensor(-1e9))),
    "added": spelled(lambda s, n: s + torch.full((n, n), -math.inf).triu(1)),
    "inverted": spelled(lambda s, n: (s + (1 - torch.ones(n, n).triu().t().repeat(2, 1, 1, 1)) * -1e4) * 2),
}
OTHERS = {
    "no mask": fused(lambda n: None),
    "no diagonal": fused(lambda n: distance(n) > 0),
    "one ahead": fused(lambda n: distance(n) >= -1),
    "backwards": fused(lambda n: distance(n) <= 0),
    "window": fused(lambda n: (distance(n) >= 0) & (distance(n) < 4)),
    "prefix": fused(lambda n: (distance(n) >= 0) | (torch.arange(n) < 2)),
    "one head": fused(lambda n: distance(n) >= -torch.arange(4).view(4, 1, 1)),
    "wrapped": fused(lambda n: (distance(n) * 100).to(torch.int8) >= 0),
    "ones as a bias": fused(lambda n: torch.ones(n, n).tril()),
    "alibi": spelled(lambda s, n: (s - distance(n)).masked_fill(distance(n) < 0, -math.inf)),
    "from data": spelled(lambda s, n: s.masked_fill((distance(n) < 0) | (s.sum(-1, keepdim=True) > 99), -1e9)),
}


def inputs(length=5, **options):
    return tensors((2, 4, length, 8), (2, 2, length, 8), (2, 2, length, 8), **options)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_is_known_and_extreme_values_give_what_the_model_gives(name):
    is_dynamic = name in ("tril", "packed", "in place", "added")
    program, watch = rewritten(CAUSAL[name], inputs(), [RULE], dynamic_dim=2 if is_dynamic else None)
    assert watch.count == 1, watch.reasons
    assert watch.calls(flash)[0].args[1].meta["val"].shape[1] == 2
    for extreme in (1, math.nan, 1e12, -1e12):
        query, key, value = inputs(9 if is_dynamic else 5)
        key[:, :, 3] = extreme
        torch.testing.assert_close(program(query, key, value), CAUSAL[name](query, key, value), equal_nan=True)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_mask_is_refused(name):
    _, watch = rewritten(OTHERS[name], inputs(), [RULE])
    assert not watch.count and watch.refusals


def test_a_window_counts_only_while_no_length_can_pass_it():
    counts = [rewritten(OTHERS["window"], inputs(3), [RULE], dim)[1].count for dim in (None, 2)]
    assert counts == [1, 0]


def test_a_dynamic_head_size():
    assert agrees(CAUSAL["is_causal"], inputs(), passes=[RULE], dynamic=True).count == 1


def test_a_buffer_and_a_kv_cache_are_refused():
    query, key, value = tensors((2, 3, 8), (2, 5, 8), (2, 5, 8))
    mask = torch.ones(3, 5, dtype=torch.bool).tril()
    _, watch = rewritten(F.scaled_dot_product_attention, (query, key, value, mask), [RULE])
    assert "an input or a buffer" in watch.reasons

    def with_cache(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(3, 5, dtype=torch.bool).tril(2))

    assert "KV cache" in rewritten(with_cache, (query, key, value), [RULE])[1].reasons


def test_training():
    assert agrees(CAUSAL["tril"], inputs(requires_grad=True), passes=[RULE]).count == 1


def test_a_language_model(tiny_llama):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(tiny_llama).requires_grad_(False)
    watch = agrees(lambda ids: model(ids, use_cache=False)[0], (torch.randint(128, (2, 5)),), passes=[RULE])
    assert watch.count == 2, watch.reasons
    assert not watch.calls(["aten::bmm", "aten::cumsum", "aten::le"])
