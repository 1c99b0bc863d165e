"""The tables of `docs/performance.md`: `fxgraft bench` on each of its models. Name some cases to run only those."""

import subprocess
import sys
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "float32-32": f"{SMOLLM2} --against eager --against stock --against backend --starts 3",
    "float32-1": f"{SMOLLM2} --length 1",
    "bfloat16-32": f"{SMOLLM2} --dtype bfloat16 --against eager --against stock --against freezing",
    "bfloat16-1": f"{SMOLLM2} --dtype bfloat16 --length 1 --against eager --against stock --against freezing",
    "generate": f"{SMOLLM2} --generate --rounds 5",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": MINILM,
    "vit": "google/vit-base-patch16-224",
}

if __name__ == "__main__":
    command = Path(sys.executable).with_name("fxgraft")
    for name in sys.argv[1:] or CASES:
        print(f"fxgraft bench {CASES[name]}", flush=True)
        subprocess.run([command, "bench", "--starts", "1", *CASES[name].split()], check=True)
