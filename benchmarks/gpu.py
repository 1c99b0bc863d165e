"""`make gpu`: all that only a GPU can show, offline and on random weights, as one table.

Each case has a process of its own, as a CUDA error spoils all that comes after it. Cases run side by side, but one that
reads the clock first waits to be alone. What has not ended within the time limit is stopped. `--device cpu` runs the
same in small.
"""

import argparse
import contextlib
import fcntl
import functools
import importlib.util
import inspect
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxgraft as fg
from fxgraft.errors import headline
from fxgraft.runtime import recordings

ROOT = Path(__file__).parents[1]
TESTS = ["tests/runtime/test_cuda_graphs.py", "tests/kernels/test_triton.py"]
FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
SIZES = {"tiny": (2, 32, 64, 4, 2), "small": (4, 512, 1024, 8, 2), "deep": (16, 512, 1024, 8, 2)}
SIZES["1B"] = 16, 2048, 8192, 32, 8
VOCABULARIES = {"tiny": 128, "small": 32000, "deep": 32000, "1B": 128256}
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"


class Skipped(Exception):
    pass


class Setup:
    """Makes the models and backends of a case, for the device and the compiler that were asked for."""

    def __init__(self, device, compiler):
        self.device, self.compiler, self.on_gpu = device, compiler, device.startswith("cuda")
        self.lock = None
        """A file on which each running case holds a shared lock."""

    def config(self, size, **more):
        size = size if self.on_gpu else "tiny"
        sizes = dict(zip(FIELDS, SIZES[size], strict=True))
        tokens = {"vocab_size": VOCABULARIES[size], "pad_token_id": 0, "eos_token_id": None}
        return transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **tokens, **more)

    def llama(self, size, dtype=torch.float32, **more):
        with torch.device(self.device):
            return transformers.AutoModelForCausalLM.from_config(self.config(size, **more), dtype=dtype).eval()

    def ids(self, *shape):
        return torch.randint(3, 128, shape, device=self.device)

    def backend(self, passes=None, **options):
        return fg.Backend(passes, compiler=self.compiler, **options)

    def stock(self, model, **options):
        inductor = self.compiler == "inductor"
        return torch.compile(model, **options) if inductor else torch.compile(model, backend="eager")

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def milliseconds(self, *calls):
        """Return each call's median over turns of ten, once all are compiled and recorded and no other case runs."""
        for call in calls:
            for _ in range(3):
                call()
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        rounds = [list(map(self._ten_calls, calls)) for _ in range(9 if self.on_gpu else 1)]
        return [statistics.median(seconds) * 100 for seconds in zip(*rounds, strict=True)]

    def _ten_calls(self, call):
        self.wait()
        start = time.perf_counter()
        for _ in range(10):
            call()
        self.wait()
        return time.perf_counter() - start


def require_close(actual, expected, share):
    error = ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
    assert error <= share, f"the result differs from eager's by {error:.2g} of its size"


def checked(function, *args, backend, **kwargs):
    report = fg.check(function, args, kwargs, backend=backend)
    assert not report.failures, report.failures[0]
    return report


def tests(setup):
    if not setup.on_gpu:
        raise Skipped("`make test` runs them on a CPU")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *TESTS], cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary = (done.stdout or done.stderr).strip().splitlines()[-1]
    assert done.returncode == 0, summary
    return summary


def check(setup, dtype):
    backend = setup.backend(cuda_graphs=True)
    report = checked(setup.llama("small", dtype), setup.ids(2, 16), use_cache=False, backend=backend)
    assert recordings.counts["replays"] or not setup.on_gpu, "nothing was replayed"
    return f"{sum(report.matches.values())} sites, {recordings.counts['replays']} replays"


def masks(setup, cudnn):
    """Check spelled-out attention in bfloat16 with grouped heads, under each kind of mask."""

    def attend(query, key, value, mask):
        key, value = (heads.repeat_interleave(2, 1) for heads in (key, value))
        scores = query @ key.mT * 0.125
        scores = scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1).to(value.dtype) @ value

    heads = [torch.randn(2, count, 64, 64, device=setup.device).bfloat16() for count in (4, 2, 2)]
    hidden = torch.ones(2, 1, 64, 64, dtype=torch.bool, device=setup.device).triu(1)
    added = [torch.where(hidden, torch.finfo(dtype).min, 0.0).to(dtype) for dtype in (torch.bfloat16, torch.float32)]
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] * cudnn + kernels, set_priority=True):
        for mask in hidden, *added:
            report = checked(attend, *heads, mask, backend=setup.backend())
            assert report.matches["attention"] == 1, f"the rule did not fire with a mask of {mask.dtype}"
    return "bool, bfloat16 and float32 masks"


def requests(setup):
    """Generate ten times, each on a static cache of its own, and count the replays."""
    model, new, kept, replays = setup.llama("small"), 8, [], []
    fast = fg.compile(model, setup.backend())
    options = {"max_new_tokens": new, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    for number in range(10):
        prompt, before = setup.ids(1, 5 + number % 3), recordings.counts["replays"]
        kept.append(transformers.StaticCache(model.config, max_cache_len=32))
        result = fast.generate(prompt, **{CACHE: kept[-1]}, **options)
        replays.append(recordings.counts["replays"] - before)
        require_close(torch.stack(result.logits, 1), model(result.sequences).logits[:, -new - 1 : -1], 1e-3)
    assert min(replays[1:]) >= new - 2 or not setup.on_gpu, f"too few of {new - 1} steps were replayed: {replays}"
    return f"replays of {new - 1} decode steps: {replays}"


def two_forwards(setup, in_trees):
    model = setup.llama("tiny").train()
    if in_trees:
        fast = torch.compile(model, backend=setup.backend(), mode="reduce-overhead")
    else:
        fast = fg.compile(model, setup.backend(cuda_graphs=True))

    def gradient(run, batches):
        loss = sum(run(batch, labels=batch, use_cache=False).loss for batch in batches)
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    with torch.enable_grad():
        for _ in range(4):
            batches = setup.ids(2, 2, 16)
            require_close(gradient(fast, batches), gradient(model, batches), 1e-3)
    assert in_trees or recordings.counts["replays"] or not setup.on_gpu, "nothing was replayed"
    return "the gradients of 4 steps are eager's"


def stored(setup):
    """Start warm with torch's own caches empty, so that the kernels can only come from ours."""
    model, ids = setup.llama("small", torch.bfloat16), setup.ids(1, 16)
    for is_warm in False, True:
        fast = fg.compile(model, setup.backend(cuda_graphs=True))
        for _ in range(3):
            require_close(fast(ids, use_cache=False).logits, model(ids, use_cache=False).logits, 0.05)
        (start,) = fg.starts(fast)
        assert start.warm == is_warm and start.not_stored is None, str(start)
        use_torch_caches_in(Path(os.environ["FXGRAFT_CACHE_DIR"], "empty"))
    return "a second compile loads the first one's kernels"


def triton_rules(setup):
    if not setup.on_gpu or importlib.util.find_spec("triton") is None:
        raise Skipped("needs a GPU and Triton")
    model, ids = setup.llama("small", torch.bfloat16), setup.ids(4, 512)
    backends = [setup.backend([*rules, *fg.default_rules()], cuda_graphs=True) for rules in (fg.triton_rules(), [])]
    report = checked(model, ids[:1, :32], use_cache=False, backend=backends[0])
    calls = [functools.partial(fg.compile(model, backend), ids, use_cache=False) for backend in backends]
    sites = ", ".join(f"{name} {report.matches[name]}" for name in ("add_rms_norm", "swiglu", "rope"))
    return "{}; {:.3g} ms with them, {:.3g} without".format(sites, *setup.milliseconds(*calls))


def training_memory(setup):
    model, ids = setup.llama("small", torch.bfloat16).train(), setup.ids(4, 512 if setup.on_gpu else 16)

    def loss(ids):
        return model(ids, labels=ids, use_cache=False).loss

    losses, peaks = [], []
    for name, run in {"eager": loss, "stock": setup.stock(loss), "fxgraft": fg.compile(loss, setup.backend())}.items():
        for _ in range(2):
            model.zero_grad()
            if setup.on_gpu:
                torch.cuda.reset_peak_memory_stats(setup.device)
            with torch.enable_grad():
                losses.append(run(ids))
                losses[-1].backward()
        require_close(losses[-1], losses[0], 0.01)
        peaks += [f"{name} {torch.cuda.max_memory_allocated(setup.device) >> 20} MiB"] if setup.on_gpu else []
    return ", ".join(peaks) or "the losses agree; memory is measured on a GPU only"


def starts(setup):
    """Time starts with `fxgraft bench`, on as many layers as the 1B model has. Their width hardly counts."""
    folder = Path(os.environ["FXGRAFT_CACHE_DIR"], "model")
    setup.config("deep", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    peer = "stock" if setup.compiler == "inductor" else "eager"
    command = [sys.executable, "-c", "from fxgraft.cli import main; main()", "bench", folder, "--random-weights"]
    command += ["--device", setup.device, "--dtype", "bfloat16", "--compiler", setup.compiler, "--against", peer]
    done = subprocess.run([*command, "--starts", "1", "--rounds", "1", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.strip().splitlines()[-1]
    result = json.loads(done.stdout)
    assert not (result["failures"] or result["not_warm"]), result["failures"] or result["not_warm"]
    pairs = {kind: [result["figures"][name][kind][0] for name in (peer, "fxgraft")] for kind in ("cold", "warm")}
    return "; ".join(
        f"{kind} {ours:.1f} s, {peer} {its:.1f} ({its / ours:.1f}x)" for kind, (its, ours) in pairs.items()
    )


def decode_step(setup):
    model, prompt, token = setup.llama("1B", torch.bfloat16), setup.ids(1, 32), setup.ids(1, 1)
    runs = {
        "eager": model,
        "reduce-overhead": setup.stock(model, mode="reduce-overhead"),
        "fxgraft": fg.compile(model, setup.backend(cuda_graphs=True)),
        "fxgraft in that mode": torch.compile(model, backend=setup.backend(), mode="reduce-overhead"),
    }
    caches = [{CACHE: transformers.StaticCache(model.config, max_cache_len=256)} for _ in runs]
    for cache in caches:
        model(prompt, **cache)
    steps = [functools.partial(run, token, **cache) for run, cache in zip(runs.values(), caches, strict=True)]
    times, expected = dict(zip(runs, setup.milliseconds(*steps), strict=True)), steps[0]().logits
    for step in steps[1:]:
        require_close(step().logits, expected, 0.1)
    ratio = times["reduce-overhead"] / times["fxgraft"]
    return ", ".join(f"{name} {taken:.3g} ms" for name, taken in times.items()) + f" ({ratio:.2f}x reduce-overhead)"


CHECKS = {
    "GPU tests": tests,
    **{
        f"check, {name}": functools.partial(check, dtype=getattr(torch, name))
        for name in ("float32", "bfloat16", "float16")
    },
    "masks, cuDNN on": functools.partial(masks, cudnn=True),
    "masks, cuDNN off": functools.partial(masks, cudnn=False),
    "ten requests": requests,
    "two forwards, cuda_graphs": functools.partial(two_forwards, in_trees=False),
    "two forwards, reduce-overhead": functools.partial(two_forwards, in_trees=True),
    "stored kernels": stored,
    "training memory": training_memory,
}
TIMINGS = {"decode step": decode_step, "Triton rules": triton_rules}
CASES = TIMINGS | CHECKS | {"starts": starts}
SHARE_FOR_CHECKS = 0.6
"""Of the time limit, so that a check which hangs leaves time for the figures."""


def use_torch_caches_in(folder):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"), TRITON_CACHE_DIR=str(folder / "triton"))


def run_case(name, setup, scratch, log, pipe):
    """Run a case in this process, with all its output in `log`, and send its verdict."""
    os.setpgid(0, 0)
    os.environ["FXGRAFT_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.manual_seed(0)
    try:
        with torch.no_grad(), (scratch / "lock").open("w") as setup.lock:
            fcntl.flock(setup.lock, fcntl.LOCK_SH)
            detail = CASES[name](setup)
        assert not recordings.counts["failures"], "a CUDA graph could not be captured"
        verdict = "ok", detail
    except Skipped as reason:
        verdict = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        verdict = "FAILED", headline(error)
    sys.stdout.flush()
    pipe.send(verdict)


def row_for(name, setup, scratch, out, begin, limit):
    """Run a case in a process of its own, which is stopped at the time limit, and return its row of the table."""
    context, start = multiprocessing.get_context("spawn"), time.monotonic()  # CUDA does not survive a fork.
    deadline = begin + limit * (SHARE_FOR_CHECKS if name in CHECKS else 1)
    verdict = "FAILED", "the time limit was reached"
    if start < deadline:
        (reader, writer), log = context.Pipe(False), out / f"{name.replace(',', '').replace(' ', '-')}.log"
        process = context.Process(target=run_case, args=(name, setup, scratch, log, writer))
        process.start()
        writer.close()
        try:
            verdict = reader.recv() if reader.poll(deadline - start) else verdict
        except EOFError:
            verdict = "FAILED", "its process died"
        finally:
            process.join(10 if time.monotonic() < deadline else 0)
            process.kill()
            with contextlib.suppress(ProcessLookupError):  # Its compilers and workers too.
                os.killpg(process.pid, signal.SIGKILL)
    detail = " ".join(verdict[1].split()).replace("|", "/")
    print(f"{name}: {verdict[0]}", file=sys.stderr, flush=True)
    return f"| {name} | {verdict[0]} | {time.monotonic() - start:.0f} | {detail} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="Run only the cases whose names begin so.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--seconds", type=float, help="The time limit: 450 on a GPU, and 3600 on a CPU.")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="For the table and each case's log.")
    given = parser.parse_args()
    setup, names = Setup(given.device, given.compiler), list(CASES)
    limit = given.seconds or (450 if setup.on_gpu else 3600)
    if setup.on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; `make gpu DEVICE=cpu` runs the same in small")
    if unknown := [prefix for prefix in given.cases if not any(name.startswith(prefix) for name in names)]:
        parser.error(f"no case begins with {unknown[0]!r}; they are: {'; '.join(names)}")
    chosen = [name for name in names if name.startswith(tuple(given.cases) or "")]
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fxgraft-gpu-", ignore_cleanup_errors=True) as scratch:
        use_torch_caches_in(Path(scratch))
        shared = {"setup": setup, "scratch": Path(scratch), "out": given.out, "begin": time.monotonic(), "limit": limit}
        row = functools.partial(row_for, **shared)
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) * 2 // 3, 1)) as side_by_side:
            rows = list(side_by_side.map(row, [name for name in chosen if name != "starts"]))
        rows += [row("starts")] if "starts" in chosen else []  # It times compiling, so it needs the cores to itself.
    device = (
        torch.cuda.get_device_name(setup.device) if setup.on_gpu else "A CPU, in small, which shows nothing of a GPU"
    )
    title = f"{device}; torch {torch.__version__}, transformers {transformers.__version__}"
    table = "\n".join([title, "", "| Case | Result | Seconds | Figures |", "| --- | --- | --- | --- |", *rows, ""])
    (given.out / "table.md").write_text(table)
    print(table)
    return any("| FAILED |" in line for line in rows)


if __name__ == "__main__":
    sys.exit(main())
