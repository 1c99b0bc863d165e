"""Whole journeys with `fg.compile(model)` and no options."""

import copy

import pytest
import torch
from processes import cold_then_warm

import fxgraft as fg

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}


def build(family="llama", **more):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **more))


@pytest.mark.parametrize(
    ("family", "config", "requests"),
    [("llama", {}, [(1, 3), (2, 9), (3, 5)]), ("mistral", {"sliding_window": 6}, [(1, 7), (2, 9)])],
)
def test_generation_over_several_lengths_and_batches(family, config, requests):
    model = build(family, **config).eval()
    fast = fg.compile(model)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for batch, length in requests:
        ids = torch.randint(1, 64, (batch, length))
        got, want = (side.generate(ids, attention_mask=ids != 0, **options).logits for side in (fast, model))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)


def test_training_over_two_lengths():
    model, batches = build(), [torch.randint(1, 64, (2, length)) for length in (6, 6, 9)]
    losses = [[], []]
    for side, seen in zip([copy.deepcopy(model), fg.compile(model)], losses, strict=True):
        optimiser = torch.optim.SGD(side.parameters(), lr=0.1)
        for ids in batches:
            optimiser.zero_grad()
            seen.append(side(ids, labels=ids).loss)
            seen[-1].backward()
            optimiser.step()
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)


def test_a_module_that_is_called_after_a_function_mode():
    class Plain(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    def program(x):
        with Plain():
            ones = torch.ones(4)
        return layers(x + ones)

    fast, x = fg.compile(program), torch.randn(4)
    torch.testing.assert_close(fast(x), program(x))
    assert fg.starts(fast)[0].no_shortcuts is None


SCRIPT = f"""
import sys, torch, transformers, fxgraft as fg
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SIZES})).eval()
fast = fg.compile(model)
options = dict(max_new_tokens=3, cache_implementation="static", output_logits=True, return_dict_in_generate=True)
for size in (1, 3), (1, 9), (2, 5):
    ids = torch.randint(1, 64, size)
    ids[1:, :2] = 0
    got, want = (side.generate(ids, attention_mask=ids != 0, **options).logits for side in (fast, model))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)
print(*set(start.outcome.partition(",")[0] for start in fg.starts(fast)))
"""


def test_generation_with_a_static_cache_and_padding_also_in_a_second_process(tmp_path):
    assert cold_then_warm(tmp_path, SCRIPT) == ["captured", "warm start"]
