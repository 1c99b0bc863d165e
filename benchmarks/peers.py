"""A call beside other runtimes, in turns in one process: `python benchmarks/peers.py [CASE ...]`.

It needs `openvino`, `zentorch`, `onnxruntime` and `onnxscript`.
Each has a model of its own, and its error is to eager's result in float32.
"""

import statistics
import sys
import tempfile
import time
import types
from pathlib import Path

import torch
import transformers

import fxgraft as fg
from fxgraft.cli.bench import results, runtimes

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
LAST_TOKEN = {"use_cache": False, "logits_to_keep": 1}
EXPORTED = ("openvino", "onnxruntime")
CASES = {
    "smollm2": (SMOLLM2, "ForCausalLM", torch.float32, (1, 512), LAST_TOKEN, EXPORTED),
    "smollm2-bfloat16": (SMOLLM2, "ForCausalLM", torch.bfloat16, (1, 512), LAST_TOKEN, ("zentorch",)),
    "minilm": (MINILM, "", torch.float32, (8, 128), {}, (*EXPORTED, "zentorch")),
    "minilm-bfloat16": (MINILM, "", torch.bfloat16, (8, 128), {}, ("openvino", "zentorch")),
    "resnet": ("microsoft/resnet-50", "ForImageClassification", torch.float32, (1, 3, 224, 224), {}, EXPORTED),
    "resnet-16": ("microsoft/resnet-50", "ForImageClassification", torch.float32, (16, 3, 224, 224), {}, EXPORTED),
    "dinov2": ("facebook/dinov2-small", "", torch.float32, (1, 3, 224, 224), {}, EXPORTED),
    "t5": ("google-t5/t5-small", "ForTextEncoding", torch.float32, (16, 128), {}, EXPORTED),
    "whisper": ("openai/whisper-tiny", "", torch.float32, (1, 80, 3000), {}, EXPORTED),
    "minilm-dynamic": (MINILM, "", torch.float32, (3, 77), {}, ("openvino", "onnxruntime")),
    "smollm2-2048": (SMOLLM2, "ForCausalLM", torch.float32, (1, 2048), LAST_TOKEN, ("openvino",)),
}
"""The model, its kind, its dtype, the input's shape, other arguments, and the peers. In a dynamic case only our
sizes are dynamic, and we compile at others."""
TURNS, TURN_SECONDS = 5, 0.25


class FirstOutput(torch.nn.Module):
    def __init__(self, model, options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def call_of(peer, model, x, folder, is_dynamic):
    if peer in EXPORTED:
        return getattr(runtimes, f"{peer}_call")(types.SimpleNamespace(model=model, args=(x,), kwargs={}), folder)
    if peer == "zentorch":
        import zentorch  # noqa: F401

        compiled = torch.compile(model, backend="zentorch", dynamic=False)
        with torch._inductor.config.patch(freezing=True):
            compiled(x)
    elif peer == "fxgraft" and is_dynamic:
        compiled = fg.compile(model, dynamic=True)
        compiled(x.repeat(2, 2))
    else:
        compiled = fg.compile(model) if peer == "fxgraft" else model
    return lambda: [compiled(x)]


def compare(name, folder):
    path, kind, dtype, shape, options, peers = CASES[name]

    def load(dtype):
        model = getattr(transformers, f"AutoModel{kind}").from_pretrained(path, dtype=dtype)
        return FirstOutput(model.get_encoder() if model.config.is_encoder_decoder else model, options).eval()

    torch.manual_seed(0)
    x = torch.randint(9999, shape) if len(shape) == 2 else torch.randn(shape)
    expected = [load(torch.float32)(x)]
    calls = {peer: call_of(peer, load(dtype), x, folder, "dynamic" in name) for peer in ("fxgraft", "eager", *peers)}
    errors = {peer: results.error(call(), expected) for peer, call in calls.items()}
    times = {peer: [] for peer in calls}
    for _ in range(TURNS):
        for peer, call in calls.items():
            time.sleep(0.05)  # The last peer's threads spin for a while.
            call()
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                times[peer].append(time.perf_counter() - start)
    cells = [f"{peer} {statistics.median(own) * 1e3:.1f} ms ({errors[peer]:.0e})" for peer, own in times.items()]
    print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            compare(name, Path(folder))
