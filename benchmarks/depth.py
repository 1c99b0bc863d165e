"""How the cold start of `fg.compile` grows with depth: SmolLM2's shape at 3 and 30 layers, and with a KV cache.

`fxgraft bench` takes each start in a new process, with a cache that holds one trivial function.
"""

import functools
import json
import statistics
import subprocess
import sys
from pathlib import Path


def build(layers, cache):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=layers)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    inputs = {"input_ids": torch.randint(config.vocab_size, (1, 32)), "use_cache": cache is not None}
    if cache == "static":
        static = inputs["cache"] = transformers.StaticCache(config, max_cache_len=1024)
        static.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")
    return model, inputs


def __getattr__(name):
    """`none_3`, `growing_30` and so on, for `depth.py:NAME`."""
    cache, _, layers = name.partition("_")
    if not layers.isdigit():
        raise AttributeError(name)
    return functools.partial(build, int(layers), None if cache == "none" else cache)


def cold_start(name):
    command = [Path(sys.executable).with_name("fxgraft"), "bench", f"{__file__}:{name}", "--json"]
    options = ["--against", "eager", "--starts", "1", "--rounds", "1"]
    done = subprocess.run([*command, *options], check=True, stdout=subprocess.PIPE)
    return statistics.median(json.loads(done.stdout)["figures"]["fxgraft"]["cold"])


if __name__ == "__main__":
    for cache in sys.argv[1:] or ["none", "static"]:
        shallow, deep = cold_start(f"{cache}_3"), cold_start(f"{cache}_30")
        print(f"KV cache {cache}: 3 layers {shallow:.1f} s, 30 layers {deep:.1f} s, {deep / shallow:.2f}x", flush=True)
