import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import fxgraft as fg
from fxgraft.runtime import forked

pytestmark = pytest.mark.skipif(forked.obstacle() is not None, reason="this process cannot be forked")

kernel_calls = []


@fg.op("background::tanh")
def tanh(x: Tensor) -> Tensor:
    if type(x) is Tensor:
        kernel_calls.append(len(x))
    return x.tanh()


def backend(*passes, required=False, **options):
    rule = fg.Rule(fg.Pattern(lambda x: x.tanh()), lambda x: tanh(x), required=required)
    return fg.Backend([rule, *passes], **{"compiler": "eager", "cache": False} | options)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()).share_memory_())

    def forward(self, x):
        self.calls += 1
        return self.linear(x.add_(1)).tanh() + torch.rand(4)


@pytest.fixture(autouse=True)
def _no_kernel_calls():
    kernel_calls.clear()


def test_calls_run_eagerly_until_the_code_is_ready_and_the_compile_touches_nothing():
    model = Noisy()
    fast = fg.compile(model, backend(), background=True)

    def calls(run, then):
        torch.manual_seed(1), random.seed(1), model.calls.zero_()
        inputs = [torch.zeros(rows, 4) for rows in (2, 3, 5, 2, 3, 9)]
        results = [run(x) for x in inputs[:3]]
        then()
        return results, [run(x) for x in inputs[3:]], inputs, model.calls.clone(), torch.rand(2), random.random()

    def wait():
        assert not kernel_calls
        fg.wait(fast)

    torch.testing.assert_close(calls(fast, wait), calls(model, tuple))
    assert kernel_calls == [2, 3, 9]
    assert [start.background for start in fg.starts(fast)] == [True, True]


def test_the_backward_graph_is_compiled_in_the_background_too():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4)
    fast = fg.compile(model, backend(), background=True)
    expected = torch.autograd.grad(fast(x).sum(), model.parameters())
    fg.wait(fast)
    torch.testing.assert_close(torch.autograd.grad(fast(x).sum(), model.parameters()), expected)
    assert kernel_calls
    assert [start.background for start in fg.starts(fast)] == [True]


def test_a_failed_compile_is_logged_and_raised_by_wait(warned):
    def broken(graph):
        raise KeyError("no such kernel")

    fast, x = fg.compile(lambda x: x.tanh(), backend(broken), background=True), torch.ones(2, 4)
    assert torch.equal(fast(x), x.tanh())
    with pytest.raises(Exception, match="no such kernel"):
        fg.wait(fast)
    assert torch.equal(fast(x), x.tanh())
    fg.wait(fast)
    (start,) = fg.starts(fast)
    assert "no such kernel" in start.eager
    assert ["no such kernel" in message for message in warned] == [True]


def test_a_call_that_the_model_refuses_raises_its_own_error_alone():
    fast = fg.compile(Noisy(), backend(), background=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.ones(2, 5))
    fg.wait(fast)
    assert not fg.starts(fast)


def test_with_a_required_rule_calls_wait():
    fg.compile(Noisy(), backend(required=True), background=True)(torch.ones(2, 4))
    assert kernel_calls == [2]


@pytest.mark.parametrize("in_loop", [False, True])
def test_what_cannot_be_handed_over_is_never_run_twice_and_says_why(in_loop, tmp_path, warned):
    @torch.compiler.disable
    def note():
        with (tmp_path / "notes").open("a") as notes:
            notes.write("x")

    def model(x):
        if in_loop:
            for _ in range(1):
                note()
        else:
            x = x.tanh()
            note()
        return x.tanh()

    fast, x = fg.compile(model, backend(), background=True), torch.ones(2, 4)
    first = fast(x)
    fg.wait(fast)
    assert torch.equal(fast(x), first)
    assert (tmp_path / "notes").read_text() == "xx"
    assert "wait for their compiles" in warned[0]


SCRIPT = """
import os, sys, time, torch, fxgraft as fg

def endless(graph):
    print(os.getpid(), flush=True)
    time.sleep(600)

fast = fg.compile(lambda x: x.sin(), fg.Backend([endless], compiler="eager"), background=True)
fast(torch.ones(2))
try:
    sys.stdin.readline() and fg.wait(fast)
except KeyboardInterrupt:
    sys.exit(0)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_program(ending, tmp_path):
    (tmp_path / "script.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], text=True, **pipes) as program:
        print("wait", file=program.stdin, flush=True)
        copy = int(program.stdout.readline())
        os.kill(program.pid, ending)
        assert "Traceback" not in program.communicate(timeout=120)[1]
    deadline = time.monotonic() + 60
    while is_running(copy) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(copy)


def test_by_default_inductors_code_takes_over_and_a_later_compile_starts_warm(tmp_path, monkeypatch):
    monkeypatch.setenv("FXGRAFT_CACHE_DIR", str(tmp_path))
    model, x = nn.Sequential(nn.Linear(256, 256), nn.GELU()), torch.randn(256, 256)
    with torch.no_grad():
        expected = model(x)  # It starts OpenMP's threads, which a forked process lacks.
        fast = fg.compile(model, background=True)
        assert torch.equal(fast(x), expected)
        fg.wait(fast)
        later = fg.compile(model)
        torch.testing.assert_close([fast(x), later(x)], [expected] * 2)
    assert [(start.background, start.warm) for start in fg.starts(fast) + fg.starts(later)] == [
        (True, False),
        (False, True),
    ], fg.starts(later)


def test_a_compile_begins_after_the_request_or_once_its_head_start_is_over(tmp_path, monkeypatch):
    class Served(nn.Tanh):
        def serve(self, x, meanwhile):
            self(x)
            meanwhile()
            return Path(begun).exists()

    def marking(graph):
        Path(begun).touch()

    begun, options = str(tmp_path / "begun"), fg.Backend([marking], compiler="eager", cache=False)
    monkeypatch.setattr("fxgraft.frontend.background._HEAD_START_SECONDS", 600)
    fast = fg.compile(Served(), options, background=True)
    assert not fast.serve(torch.ones(2), lambda: time.sleep(1.5))
    fg.wait(fast)
    Path(begun).unlink()
    monkeypatch.setattr("fxgraft.frontend.background._HEAD_START_SECONDS", 0)
    assert fast.serve(torch.ones(2, 2), lambda: fg.wait(fast))
