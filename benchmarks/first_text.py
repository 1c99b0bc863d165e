"""Seconds until `generate` first returns, and then for a prompt of another length.

`python benchmarks/first_text.py [--model NAME] [WAY ...]`. Each way has a process of its own, and the clock starts when
the model is loaded. All caches are empty, but for `second`, which has those that `ours` has left.
"""

import argparse
import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

WAYS = ("eager", "stock", "ours", "second", "background")


def measure(way, name, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    start = time.perf_counter()
    if way == "stock":
        model.forward = torch.compile(model.forward)
    elif way != "eager":
        import fxgraft as fg

        model = fg.compile(model, background=way == "background")
    for length in (12, 20):
        model.generate(
            torch.arange(10, 10 + length)[None], min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
        )
        print(time.perf_counter() - start)
        if way == "background":
            fg.wait(model)
        start = time.perf_counter()
    if way == "second" and not all(found.warm for found in fg.starts(model)):
        sys.exit("\n".join(map(str, fg.starts(model))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS, help=", ".join(WAYS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.model, options.tokens)
    # An installed package has its bytecode. A checkout may not, and Python would then compile it on the clock.
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("fxgraft").origin), quiet=2)
    print(f"{'':12}{'first text':>12}{'second prompt':>16}")
    with tempfile.TemporaryDirectory() as root:
        for way in options.ways:
            folder = os.path.join(root, "ours" if way == "second" else way)
            os.makedirs(folder, exist_ok=True)
            caches = {"FXGRAFT_CACHE_DIR": f"{folder}/fxgraft", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
            command = [sys.executable, __file__, *sys.argv[1:], "--measure", way]
            ran = subprocess.run(command, env=os.environ | caches | {"TMPDIR": folder}, capture_output=True, text=True)
            if ran.returncode:
                sys.exit(ran.stderr)
            first, second = map(float, ran.stdout.split()[-2:])
            print(f"{way:12}{first:10.2f} s{second:14.2f} s", flush=True)


if __name__ == "__main__":
    main()
