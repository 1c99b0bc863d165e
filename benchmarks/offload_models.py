"""Do real models agree with eager on ONNX Runtime, and how much of each is offloaded?

python benchmarks/offload_models.py [minilm|resnet|smollm2 ...] [--frozen] [--dynamic]
"""

import argparse
import sys

import torch
import transformers

import fxgraft as fg
from fxgraft.observer import Observer
from fxgraft.offload import coverage

TEXTS = ["A short one.", "The quick brown fox jumps over the lazy dog, and then it runs back into the wood."]
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "aten::gelu"),
    "resnet": ("microsoft/resnet-50", transformers.AutoModelForImageClassification, "aten::max_pool2d_with_indices"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, "aten::silu"),
}


class Blocks(Observer):
    def __init__(self):
        self.seen = []

    def offloaded(self, blocks, role):
        self.seen += blocks


def batches(name, checkpoint):
    if name == "resnet":
        return [{"pixel_values": torch.randn(2, 3, 224, 224)}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return [dict(tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")) for side in ("left", "right")]


def agrees(name, options):
    checkpoint, loader, kept = MODELS[name]
    model = loader.from_pretrained(checkpoint, dtype=torch.float32).eval()
    right = True
    for keep in ([], [kept]):
        torch.compiler.reset()
        blocks = Blocks()
        offload = fg.Offload(fg.delegates.OnnxRuntime(frozen_weights=options.frozen), keep_in_torch=keep)
        backend = fg.Backend(compiler="eager", offload=offload, tune=False, cache=False).replace(observer=blocks)
        compiled = torch.compile(model, backend=backend, dynamic=options.dynamic)
        pairs = [(compiled(**batch)[0], model(**batch)[0]) for batch in batches(name, checkpoint)]
        error = torch.stack([(got - want).abs().max() / want.abs().max() for got, want in pairs]).max()
        share, count = coverage(blocks.seen), sum(block.delegate is not None for block in blocks.seen)
        print(f"{name:8} keeping {keep}: {share:.1%} offloaded in {count} blocks, largest relative error {error:.1e}")
        right = right and error < 1e-4 and (bool(keep) or share >= 0.95)
        for reason in [] if keep else sorted({reason for block in blocks.seen for reason in block.reasons}):
            print(f"    {reason}")
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--frozen", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        results = [agrees(name, options) for name in options.models]
    sys.exit(not all(results))
