"""What a check costs beside a plain compile and call, with the eager compiler, in time and in memory.

    python benchmarks/check_cost.py [MODEL] [--dtype bfloat16] [--length 256] [--runs 3]

Each figure is the median over new processes, with no cache and with the model loaded and called once before.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

import fxgraft as fg
from fxgraft.cli.models import ModelOptions, load_model


@fg.op("cost::swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@fg.op("cost::rope")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


RULES = {
    "none": lambda: [],
    "default": fg.default_rules,
    "default, swiglu, rope": lambda: [
        *fg.default_rules(),
        fg.Rule(fg.patterns.swiglu, swiglu),
        fg.Rule(fg.patterns.rope, rope),
    ],
}


def measure(name, options, rules, checks):
    """Seconds, the process's peak memory in MiB, and the number of sites."""
    loaded, sites = load_model(name, options), 0
    backend = fg.Backend(RULES[rules](), compiler="eager", tune=False, cache=False)
    with torch.no_grad():
        loaded.model(*loaded.args, **loaded.kwargs)
        start = time.perf_counter()
        if checks:
            report = fg.check(loaded.model, loaded.args, loaded.kwargs, backend=backend)
            report.assert_ok()
            sites = len(report.sites)
        else:
            torch.compile(loaded.model, backend=backend)(*loaded.args, **loaded.kwargs)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), sites


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype")
    parser.add_argument("--length", type=int)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    options = ModelOptions(dtype=given.dtype, length=given.length)

    def in_new_process(rules, checks):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, given.model, options, rules, checks).result()

    print(f"{'rules':<22} {'sites':>5} {'plain s':>8} {'check s':>8} {'ratio':>6} {'plain MiB':>10} {'check MiB':>10}")
    for rules in RULES:
        runs = [(*in_new_process(rules, False), *in_new_process(rules, True)) for _ in range(given.runs)]
        plain, plain_peak, _, check, peak, sites = map(statistics.median, zip(*runs, strict=True))
        times = f"{plain:8.1f} {check:8.1f} {check / plain:6.2f}"
        print(f"{rules:<22} {sites:5.0f} {times} {plain_peak:10.0f} {peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
