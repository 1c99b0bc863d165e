"""`fxgraft check`."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fxgraft.cli import app

MODEL = """import torch

def build():
    print("a model that prints")
    return lambda x: x.tanh() * x + 1, (torch.randn(4, 4),)
"""
RULES = "import fxgraft as fg\n\nRULES = [fg.Rule(lambda x: {}, lambda x: {}, name='mine')]\n"
TINY = "my model.py:build", "--compiler", "eager"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("fxgraft.testing.calls.workload._TIMING_SECONDS", 0)
    Path("my model.py").write_text(MODEL, encoding="utf-8")


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)


def in_new_process(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_one_screen_for_the_built_in_model_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = check("--compiler", "eager", "--length", "4")
    assert result.exit_code == 0 and len(result.stdout.splitlines()) < 24
    for line in ("ok  built-in", "rms_norm +9", "attention +4", r"pieces +\d+ \(\d unique", "first result +[0-9]"):
        assert re.search(f"^{line}", result.stdout, re.M)
    assert re.search(r"largest error .*tolerance(.|\n)*a call .*eager", result.stdout)
    assert "The pieces ran op by op" in result.stdout
    assert "Capturing" in result.stderr and "Compiling" in result.stderr


def test_json_stands_alone_and_a_rules_file_may_be_saved_on_windows():
    Path("my rules.py").write_text(RULES.format("x.tanh() * x", "x * x.tanh()"), encoding="utf-8-sig", newline="\r\n")
    result = check(*TINY, "--rules", "my rules.py", "--json", "--grad", "--dynamic")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["ok"], data["matches"]) == (0, True, {"mine": 1})
    assert data["pieces"] == data["unique_pieces"] == 2


def test_a_wrong_rule_is_a_finding():
    Path("rules.py").write_text(RULES.format("x.tanh() * x", "x.sin() * x"), encoding="utf-8")
    result = check(*TINY, "--rules", "rules.py", "--html", "a page.html", "--repro", "repro.py")
    assert result.exit_code == 1 and "blame: mine" in result.stdout and "my model.py:5" in result.stdout
    assert "To blame: <code>mine</code>" in Path("a page.html").read_text(encoding="utf-8")
    with pytest.raises(AssertionError):
        runpy.run_path("repro.py")
    assert check(*TINY, "--rules", "rules.py", "--atol", "100").exit_code == 0


def test_a_rule_with_no_site_shows_its_nearest_miss():
    Path("rules.py").write_text(RULES.format("x.tanh() * x + 2", "x"), encoding="utf-8")
    result = check(*TINY, "--rules", "rules.py")
    assert result.exit_code == 1
    assert re.search(r"mine has no site. Nearest misses:\n.*1.*2.*\n +at .*my model.py:5", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "source", "saying"),
    [
        (["--rules", "none.py"], "", "No such file: none.py"),
        (["--rules", "."], "", "is a folder"),
        (["--rules", "it.py"], "rules = []", "it.py has no RULES"),
        (["--rules", "it.py"], "RULES = 3", "must be a list of passes"),
        (["--rules", "it.py"], "RULES = [3]", "3 is not a pass"),
        (["--rules", "it.py"], "\nRULES = [missing]", "it.py:2: NameError: name 'missing' .*`RULES = \\[missing\\]`"),
        (["--rules", "it.py"], "\n\nRULES = [", "it.py:3: SyntaxError"),
        (["--rules", "it.py"], "import sys; sys.exit(0)", "it.py:1: SystemExit"),
        (["--rules", "it.py"], "import fxgraft as fg\nfg.Rule(lambda x: -x, lambda x, y: x)", "it.py:2: .*parameters"),
        (["none.py:build"], "", "No such file: none.py"),
        (["it.py"], "", "it.py:name"),
        (["it.py:build"], "", "has no function 'build'"),
        (["it.py:build"], "def build(): return 3", r"must return \(model, args\)"),
        (["it.py:build"], "def build():\n    return 1 / 0", "it.py:2: ZeroDivisionError"),
        (["it.py:build"], "def build():\n    return lambda x: x.no, (1,)", "fails without compiling: it.py:2"),
        (["my model.py:build", "--batch", "2"], "", "--batch does not apply"),
        (["none.pt2"], "", "No such file"),
        (["./none"], "", "No such file or folder"),
        (["."], "", "has no config.json"),
        (["--device", "abacus"], "", "'abacus' cannot be used"),
        (["--html", "none/page.html"], "", "there is no folder none"),
    ],
)
def test_bad_input_is_one_line(arguments, source, saying):
    Path("it.py").write_text(source, encoding="utf-8")
    result = check(*arguments, "--compiler", "eager")
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"error: .*{saying}.*\n", result.stderr)


def test_no_cpp_compiler():
    ended = in_new_process(f"from fxgraft.cli import app; app(['check', {TINY[0]!r}])", CXX="no-such-compiler")
    assert ended.returncode == 0, ended.stderr
    assert len(re.findall(r"C\+\+ compiler.*run with the eager compiler", ended.stderr)) == 1


def test_help_imports_no_torch():
    calls = "[app(each, standalone_mode=False) for each in (['--help'], ['check', '--help'])]"
    ended = in_new_process(f"import sys; from fxgraft.cli import app; {calls}; sys.exit('torch' in sys.modules)")
    assert ended.returncode == 0 and "Usage" in ended.stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["check", "--length", "9" * 23], {}, "--length"),
        (["check", "--compiler", "eager", "--length", str(2**24), "--batch", str(2**24)], {}, "--batch"),
        (["check", "--dtype", "int3"], {}, "--dtype"),
        (["check", "--rtol", "nan"], {}, "--rtol"),
        (["check", "--no-such-option"], {}, "--no-such-option"),
        (["--no-such-option"], {}, "--no-such-option"),
        (["no-such-command"], {}, "no-such-command"),
        (["bench", "--rounds", "0"], {}, "--rounds"),
        (["cache", "no-such-action"], {}, "no-such-action"),
        (["check", *TINY], {"FXGRAFT_CACHE_MAX_MB": "2GB"}, "FXGRAFT_CACHE_MAX_MB"),
        (["bench", *TINY], {"FXGRAFT_CACHE_MAX_MB": "2GB"}, "FXGRAFT_CACHE_MAX_MB"),
        (["check", *TINY, "--html", "n" * 300], {}, "name too long"),
    ],
)
def test_any_bad_input_is_one_line_that_names_the_cause(arguments, environment, cause):
    result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1 and cause in result.stderr


def test_a_variable_that_torch_cannot_read_is_named():
    done = in_new_process("from fxgraft.cli import app; app(['check'])", TORCH_LOGS="no_such_log")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "TORCH_LOGS=no_such_log" in done.stderr


def test_the_traceback_can_be_asked_for():
    result = CliRunner().invoke(app, ["check", "--html", "n" * 300], env={"FXGRAFT_TRACEBACK": "1"})
    assert result.exit_code == 2 and "Traceback" in result.stderr
