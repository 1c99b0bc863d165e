"""Time and peak memory of a fine-tuning step: eager, stock, ours with the default rules, and with `training_rules()`.

The model is SmolLM2-135M with random weights, cut to some layers. Each way runs in a process of its own. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

WAYS = ("eager", "stock", "ours", "training_rules")


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def measure(way, options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    import fxgraft as fg

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=options.layers)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    ids, optimizer = torch.randint(40000, (options.batch, options.tokens)), torch.optim.SGD(model.parameters(), lr=0.1)

    def run(ids):
        return model(ids, labels=ids, use_cache=False).loss

    rules = [*(fg.training_rules() if way == "training_rules" else ()), *fg.default_rules()]
    step = run if way == "eager" else torch.compile(run) if way == "stock" else fg.compile(run, fg.Backend(rules))
    walls, cpus, losses = [], [], []
    for number in range(options.steps):
        if number == 1:
            Path("/proc/self/clear_refs").write_text("5")
            before = mebibytes("VmRSS")
        wall, cpu = time.perf_counter(), time.process_time()
        loss = step(ids)
        loss.backward()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    peak = mebibytes("VmHWM")
    return {"times": [walls[0], min(walls[1:]), min(cpus[1:])], "memory": [peak - before, peak], "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS, help=f"any of {', '.join(WAYS)}")
    for name, default in ("layers", 4), ("batch", 4), ("tokens", 512), ("steps", 20):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--child", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, options)))
        return
    print("| | First step | A step | CPU time | Memory of a step | Peak | Last loss | Largest gap to the first row |")
    print("| --- " * 8 + "|")
    first = None
    for way in options.ways:
        output = subprocess.check_output([sys.executable, *sys.argv, "--child", way], text=True)
        found = json.loads(output.splitlines()[-1])
        first = first or found["losses"]
        gap = max(abs(own - other) for own, other in zip(found["losses"], first, strict=True))
        cells = [f"{seconds:.2f} s" for seconds in found["times"]] + [f"{size} MiB" for size in found["memory"]]
        print(f"| {way} | {' | '.join(cells)} | {found['losses'][-1]:.4f} | {gap:.1e} |", flush=True)


if __name__ == "__main__":
    main()
