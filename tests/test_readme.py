"""The README's commands, run on a copy of the project that is installed outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"^```sh\n(.*?)^```$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
COMMANDS = [shlex.split(line, comments=True) for block in BLOCKS for line in block.splitlines()]


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commands_of(program):
    return [words[1:] for words in COMMANDS if words[0] == program]


def test_each_command_is_run_here():
    assert {words[0] for words in COMMANDS} == {"make", "pip", "fxgraft"}


@pytest.mark.parametrize("arguments", commands_of("make"), ids=" ".join)
def test_make_sets_up_what_it_runs(arguments, tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    first, *_, last = run(["make", "--dry-run", "--no-print-directory", *arguments], cwd=tmp_path).splitlines()
    assert first.endswith("-m venv .venv")
    assert re.search(r"\.venv/bin/(fxgraft check|python -m pytest)", last)


def test_the_installed_command_checks_a_model(tmp_path, tiny_llama):
    clone, site, elsewhere = tmp_path / "clone", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    for arguments in commands_of("pip"):
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
        run([sys.executable, "-m", "pip", *arguments, *offline], cwd=clone)

    def files(root):
        return {each.relative_to(root) for each in (root / "fxgraft").rglob("*.*") if each.suffix != ".pyc"}

    assert files(site) == files(clone / "src")
    elsewhere.mkdir()
    for arguments in commands_of("fxgraft"):
        arguments = [tiny_llama if each.startswith("HuggingFaceTB/") else each for each in arguments]
        screen = run([site / "bin" / "fxgraft", *arguments], cwd=elsewhere, env=os.environ | {"PYTHONPATH": str(site)})
        assert re.search(r"^ok .*^rms_norm +5$", screen, re.MULTILINE | re.DOTALL), screen
    assert (elsewhere / "report.html").exists()
