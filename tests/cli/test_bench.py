import json

from rich.console import Console
from typer.testing import CliRunner

from fxgraft.cli import app
from fxgraft.cli.bench.job import Figures, Gain, Measurements
from fxgraft.cli.bench.tables import render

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
        console.print(*render(result))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_each_is_measured_and_each_rule_is_left_out(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "rules.py").write_text(RULES)
    options = ["--compiler", "eager", "--starts", "1", "--rounds", "2", "--each-rule", "--json"]
    done = CliRunner().invoke(app, ["bench", f"{tmp_path}/model.py:build", "--rules", f"{tmp_path}/rules.py", *options])
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert list(result["figures"]) == ["eager", "fxgraft"]
    for figures in result["figures"].values():
        assert {name: len(each) for name, each in figures.items()} == {"cold": 1, "warm": 1, "call": 2, "memory": 1}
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
