"""Runs an unedited language model on int8 weights, and frees the originals.

python examples/int8_weights.py [MODEL_ID_OR_FOLDER]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import fxgraft as fg

prepared = []


@fg.prepare(fake=lambda weight: (torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight))))
def quantise(weight):
    prepared.append(weight.numel())
    scales = weight.abs().amax(1).clamp(min=1e-12) / 127
    return (weight / scales[:, None]).round().to(torch.int8), scales


@fg.op("example::int8_linear")
def int8_linear(x: torch.Tensor, rounded: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, rounded.to(x.dtype)) * scales  # Your kernel goes in `@int8_linear.kernel`.


def replacement(x, weight, bias):
    product = int8_linear(x, *quantise(weight))
    return product if bias is None else product + bias


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
rule = fg.Rule(fg.patterns.linear, replacement, tolerance=0.1, skip=["lm_head"])
fast, ids = fg.compile(model, fg.Backend([*fg.default_rules(), rule])), torch.arange(3, 11)[None]

before = fast.generate(ids, max_new_tokens=8, do_sample=False)
assert len(prepared) == sum(isinstance(module, torch.nn.Linear) for module in model.model.modules())
freed = fg.release_weights(fast)
assert freed == 4 * sum(prepared)
assert torch.equal(fast.generate(ids, max_new_tokens=8, do_sample=False), before)
print(f"{len(prepared)} weights were prepared once each, and {freed / 2**20:.0f} MiB are freed")
