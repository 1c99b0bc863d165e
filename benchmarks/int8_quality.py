"""What `fg.int8_rules()` costs in perplexity, on the language reference in Python's library, and saves in memory."""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxgraft as fg

WINDOWS, LENGTH = 16, 512


def perplexity(model, windows):
    return torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows]).mean().exp().item()


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values())[:100_000], return_tensors="pt").input_ids
    windows = tokens.split(LENGTH, dim=1)[:WINDOWS]
    fast = fg.compile(model, fg.Backend([*fg.default_rules(), *fg.int8_rules()]))
    with torch.no_grad():
        exact, rounded = perplexity(model, windows), perplexity(fast, windows)
    print(f"Perplexity: {exact:.3f} in float32, {rounded:.3f} in int8 ({rounded / exact - 1:+.1%})")
    print(f"fg.release_weights frees {fg.release_weights(fast) / 2**20:.0f} MiB")
