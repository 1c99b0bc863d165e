"""Generates text through fg.compile: with transformers' static cache, then with an attention op that writes the cache.

python examples/generate.py [MODEL_ID_OR_FOLDER]
"""

import inspect
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import Cache, StaticLayer
from transformers.masking_utils import sdpa_mask

import fxgraft as fg

LONGEST_PROMPT, NEW_TOKENS = 64, 16


@fg.op("example::attend", mutates=("keys", "values"), fake=lambda query, *rest: query.new_empty(query.shape))
def attend(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, end: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Stores `key` and `value` before position `end`, and attends to the filled part of the cache alone."""
    stop = int(end)
    keys[:, :, stop - key.shape[2] : stop] = key
    values[:, :, stop - key.shape[2] : stop] = value
    filled = keys[:, :, :stop], values[:, :, :stop], mask[..., :stop]
    return F.scaled_dot_product_attention(query, *filled, scale=scale, enable_gqa=True).contiguous()


class WrittenByAttention(StaticLayer):
    def update(self, key, value, *args, **kwargs):
        return (key, self.keys, self.cumulative_length.add_(key.shape[2])), (value, self.values)


def own_attention(module, query, key, value, mask, scaling, **kwargs):
    (key, keys, end), (value, values) = key, value
    return attend(query, key, value, keys, values, end, mask, scaling).transpose(1, 2), None


AttentionInterface.register("own", own_attention)
AttentionMaskInterface.register("own", lambda **given: sdpa_mask(**given | {"allow_is_causal_skip": False}))

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
config = model.config
CACHE = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # By the release.


def generate(model, inputs, layer=None, new_tokens=NEW_TOKENS):
    """With a cache of fixed size whose layers are of the class `layer`, or else with transformers' growing one."""
    cache = None
    if layer is not None:
        cache = Cache(layers=[layer(LONGEST_PROMPT + NEW_TOKENS) for _ in range(config.num_hidden_layers)])
        rows = len(inputs["input_ids"])
        cache.early_initialization(rows, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
    return model.generate(**inputs, **{CACHE: cache}, max_new_tokens=new_tokens, do_sample=False)


def serve(requests, attention, layer, backend, batch):
    prompts = [tokenizer(texts, padding=True, return_tensors="pt") for texts in requests]
    expected = [generate(model, each) for each in prompts]

    tokens = fg.Dim("tokens", 1, LONGEST_PROMPT)
    axes = {
        "input_ids": {0: batch, 1: tokens},
        "position_ids": {0: batch, 1: tokens},
        "attention_mask": {0: batch, 2: tokens},
        f"{CACHE}.layers.*.keys": {0: batch},
        f"{CACHE}.layers.*.values": {0: batch},
    }
    model.set_attn_implementation(attention)
    fast = fg.compile(model, backend, dynamic=axes)

    def rehearse(batch, tokens):
        if tokens > 1:  # Each step after the first has one token.
            ids = torch.full((batch, tokens), 5)
            generate(fast, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, layer, new_tokens=2)

    starts = fg.warm_up(fast, rehearse)
    print(f"{attention}: {len(starts)} graphs, {sum(each.warm for each in starts)} of them from the cache")
    for inputs, wanted in zip(prompts, expected, strict=True):
        result = generate(fast, inputs, layer)
        assert torch.equal(result, wanted), "the tokens differ from eager's"
        print(*map(repr, tokenizer.batch_decode(result, skip_special_tokens=True)), sep="\n")
    assert fg.starts(fast) == starts, "a prompt was compiled after the warm-up"


texts = ["The capital of France is", "Once upon a time, in a village by the sea, there lived", "Water boils at"]
serve([[each] for each in texts], "sdpa", StaticLayer, fg.Backend(), fg.Dim("batch", 1, 1))
serve([texts, texts[::2]], "own", WrittenByAttention, fg.Backend(split_at=[attend]), fg.Dim("batch", 2, 4))
