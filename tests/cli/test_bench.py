import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from processes import FORK_SERVER
from rich.console import Console, Group
from typer.testing import CliRunner

from fxgraft.cli import app
from fxgraft.cli.bench import results, runs, worker
from fxgraft.cli.bench.job import PACKAGES, Figures, Gain, Job, Measurements, Peer, Subject
from fxgraft.cli.bench.tables import render
from fxgraft.cli.errors import UsageError
from fxgraft.cli.options import CompilerName, ModelOptions

MODEL = """
import torch

def build():
    return (lambda x: torch.nn.functional.silu(x) * x.cos()), (torch.ones(4),)
"""
RULES = """
import fxgraft as fg

RULES = [fg.Rule(fg.patterns.swiglu, lambda gate, up: gate.sigmoid() * (gate * up)), *fg.default_rules()[2:3]]
"""


def shown(result):
    console = Console(width=120)
    with console.capture() as captured:
        console.print(Group(*render(result)))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_each_is_measured_and_each_rule_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "multiprocessing", SimpleNamespace(get_context=lambda method: FORK_SERVER))
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "rules.py").write_text(RULES)
    options = ["--compiler", "eager", "--starts", "1", "--rounds", "2", "--each-rule", "--json"]
    done = CliRunner().invoke(app, ["bench", f"{tmp_path}/model.py:build", "--rules", f"{tmp_path}/rules.py", *options])
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert list(result["figures"]) == ["eager", "fxgraft"]
    for figures in result["figures"].values():
        assert {name: len(each) for name, each in figures.items()} == {"cold": 1, "warm": 1, "call": 2, "memory": 1}
    assert result["errors"]["fxgraft"] < 1e-6 and result["best_peer"] == "eager" and not result["not_warm"]
    gains = [(each["name"], each["sites"], len(each["without"])) for each in result["gains"]]
    assert gains == [("swiglu", 1, 2), ("gelu_tanh", 0, 0), ("kernel choice", 0, 0)]


def test_generating_needs_a_language_model():
    done = CliRunner().invoke(app, ["bench", "--generate"])
    assert done.exit_code == 2
    assert "--generate needs a transformers model" in done.stderr


def test_the_table_has_medians_spreads_and_ratios():
    figures = {
        "stock": Figures([40, 44], [8], [0.1, 0.2, 0.3], [2**30]),
        "fxgraft": Figures([7], [1], [0.05], [2**29]),
    }
    lines = shown(Measurements("[bold]model", None, figures, [Gain("[red]rule", 3, [0.05], [0.06])]))
    assert "[bold]model" in lines
    assert "stock 42.00 s ±2% 8.00 s 200 ms ±25% 1024 MiB" in lines
    assert "beside stock 6.00x 8.00x 4.00x 2.00x" in lines
    assert "[red]rule 3 60 ms 1.20x" in lines
    assert "fxgraft 7.00 s 1.00 s 640.0 tokens/s 512 MiB" in shown(Measurements("model", 32, figures))


def test_tokens_need_generate():
    done = CliRunner().invoke(app, ["bench", "--tokens", "3"])
    assert done.exit_code == 2 and "--tokens needs --generate" in done.output


@pytest.fixture
def workers(monkeypatch):
    """Stand in for the processes. A peer's call takes as many seconds as its name has letters."""

    class Worker:
        alive = most = 0
        errors, raising = {}, ()

        def __init__(self, name, folder):
            self.name = name

        def __enter__(self):
            Worker.alive += 1
            Worker.most = max(Worker.most, Worker.alive)
            return self

        def __exit__(self, *error):
            Worker.alive -= 1

        def __call__(self, function, *args):
            if function == "prepare":
                return Subject("model", None, args[0].options.device == "cuda", 0.01)
            if function == "why_not_warm":
                return ["no capture is stored"]
            if self.name in self.raising:
                raise UsageError("it raised NotImplementedError")
            return self.errors.get(self.name, 0.0) if function == "error_of_call" else len(self.name)

    monkeypatch.setattr(runs, "_Worker", Worker)
    return Worker


@pytest.mark.parametrize(
    ("device", "peers", "at_once"), [("cpu", ["eager", "stock"], 3), ("cuda", ["eager", "stock", "reduce-overhead"], 1)]
)
def test_a_gpu_holds_one_model_at_a_time_and_has_reduce_overhead_as_a_peer(workers, device, peers, at_once):
    done = CliRunner().invoke(app, ["bench", "--device", device, "--rounds", "3", "--json"])
    calls = {name: len(figures["call"]) for name, figures in json.loads(done.stdout)["figures"].items()}
    assert calls == dict.fromkeys([*peers, "fxgraft"], 3)
    assert (workers.most, workers.alive) == (at_once, 0)


def test_a_peer_that_is_wrong_or_raises_gets_no_time(workers):
    workers.errors, workers.raising = {"stock": 0.5, "fxgraft": 0.02}, ["eager"]
    job = Job(None, ModelOptions(), None, CompilerName.eager, None)
    result = runs.measure(job, [Peer.eager, Peer.stock, Peer.openvino, Peer.onnxruntime], 2, 1, False, str)
    assert list(result.figures) == ["openvino", "onnxruntime", "fxgraft"] and result.best_peer == "openvino"
    text = "\n".join(shown(result))
    assert "stock is not timed: its result differs from eager's by 0.5" in text
    assert "eager is not timed: it raised NotImplementedError" in text and "missed: no capture is stored" in text
    assert "beside openvino, the best peer" in text and "fxgraft is off by more than rounding" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "pip install openvino"), (["--generate"], "cannot take --generate"), (["--device", "cuda"], "runs on a CPU")],
)
def test_a_peer_that_cannot_run_is_refused(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    done = CliRunner().invoke(app, ["bench", "--against", "openvino", *options])
    assert done.exit_code == 2 and message in done.stderr


def test_the_error_of_a_result():
    x = torch.tensor([3.0, 4.0, -math.inf, math.nan])
    assert results.error([x], [x]) == 0 and results.error([x, x * 1.5], [x, x]) == 0.5
    assert results.error([x[:2]], [x]) == results.error([x * math.nan], [x]) == results.error([], [x]) == math.inf
    close, other = torch.tensor([1.0, 1.001]), torch.tensor([9.0, 0.0])
    assert results.generation_error([close.flip(0), other], [close, close]) < 0.01
    assert results.generation_error([close, other], [close, close]) > 1


@pytest.mark.parametrize("peer", [Peer.onnxruntime, Peer.openvino])
def test_a_runtime_gives_eagers_result_and_starts_warm_from_its_file(peer, tmp_path, monkeypatch):
    for package in PACKAGES[peer]:
        pytest.importorskip(package)
    (tmp_path / "model.py").write_text(MODEL)
    job = Job(f"{tmp_path}/model.py:build", ModelOptions(), None, CompilerName.eager, None)
    subject = worker.prepare(job, [peer], tmp_path / "expected.pt")
    for _ in range(2):
        worker.start(job, peer, tmp_path)
        assert worker.error_of_call(job, tmp_path / "expected.pt") < subject.tolerance
        monkeypatch.setattr(torch.export, "export", None)
