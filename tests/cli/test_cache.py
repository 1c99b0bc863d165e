import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import fxgraft as fg
from fxgraft.cli import app


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXGRAFT_CACHE_DIR", str(tmp_path))
    return tmp_path


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["cache", *arguments])
    assert result.exit_code == status, result.output
    return result.output


def start(slope):
    fg.compile(torch.nn.LeakyReLU(slope), fg.Backend((), compiler="eager"))(torch.ones(3))


def test_an_empty_cache(folder):
    assert f"{folder}: empty" in run()
    assert "No start" in run("why")


def test_it_lists_and_clears(folder):
    start(0.1)
    assert "compiled graphs" in run("list")
    listed = json.loads(run("--json"))
    assert listed["kinds"]["graph"]["entries"] == 1
    assert listed["bytes"] == sum(each.stat().st_size for each in folder.glob("*/*"))
    assert "empty" in run("--dir", str(folder / "other"))
    assert "Removed 3 entries" in run("clear")
    assert json.loads(run("--json"))["kinds"] == {}


def test_it_says_why_the_last_start_missed(folder):
    start(0.1)
    assert "LeakyReLU: captured, because no capture of this model is stored" in run("why")
    start(0.1)
    assert "LeakyReLU: warm start" in run("why")
    start(0.2)
    assert "model.negative_slope has changed" in json.loads(run("why", "--json"))[0]["outcome"]


def test_bad_usage(folder, monkeypatch):
    (folder / "file").touch()
    assert "not a folder" in run("--dir", str(folder / "file"), status=2)
    monkeypatch.setenv("FXGRAFT_CACHE_MAX_MB", "lots")
    assert "FXGRAFT_CACHE_MAX_MB" in run(status=2)


def test_it_does_not_import_torch(folder):
    script = "import sys, fxgraft.cli as c; c.app(['cache'], standalone_mode=False); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
