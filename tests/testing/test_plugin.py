"""The pytest plugin, as installed, in projects of its own."""

import os
import subprocess
import sys

WITH_FXGRAFT = """
import os, pathlib, pytest, torch
import fxgraft as fg

def program(x):
    return x.tanh() * x

def check(rule):
    return fg.check(program, (torch.randn(4),), backend=fg.Backend([rule], compiler="eager"))

@pytest.mark.parametrize("round", range(3))
def test_apart(round):
    folder, seen = pathlib.Path(os.environ["FXGRAFT_CACHE_DIR"]), []
    assert not any(folder.iterdir())
    (folder / "left behind").touch()
    torch.compile(program, backend=fg.Backend([seen.append], compiler="eager"))(torch.randn(4 + round))
    assert [node.meta["val"].shape for node in seen[0].find_nodes(op="placeholder")] == [(4 + round,)]

def test_wrong():
    check(fg.Rule(program, lambda x: x.sin() * x, name="wrong")).assert_ok()

def test_idle():
    report = check(fg.Rule(program, program, when=lambda x: False, name="shy"))
    assert report.matches["shy"]
"""
WITH_FIXTURES = """
import os, pytest
import fxgraft

class TestClass:
    @pytest.fixture(scope="class", autouse=True)
    def named(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FXGRAFT_CACHE_DIR", "of the class")
            yield

    @pytest.mark.parametrize("round", range(2))
    def test_class(self, round):
        assert os.environ["FXGRAFT_CACHE_DIR"] == "of the class"

def test_between():
    assert os.listdir(os.environ["FXGRAFT_CACHE_DIR"]) == []

@pytest.fixture(scope="session")
def session():
    os.environ["FXGRAFT_CACHE_DIR"] = "of the session"

@pytest.mark.parametrize("round", range(2))
def test_session(session, round):
    assert os.environ["FXGRAFT_CACHE_DIR"] == "of the session"
"""
WITHOUT = """
import os, sys

def test_untouched(request):
    assert request.config.pluginmanager.has_plugin("fxgraft")
    assert not {"torch", "fxgraft"} & set(sys.modules)
    assert "FXGRAFT_CACHE_DIR" not in os.environ

def test_failing():
    assert False
"""


def run_pytest(folder, source):
    (folder / "test_it.py").write_text(source, encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "FXGRAFT_CACHE_DIR"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_tests_are_kept_apart_and_failures_show_the_diff_and_near_misses(tmp_path):
    output = run_pytest(tmp_path, WITH_FXGRAFT)
    assert "2 failed, 3 passed" in output, output
    assert "what wrong did to graph 1" in output
    assert "\n-tanh: float32[4] = aten::tanh(" in output and "\n+sin: float32[4] = aten::sin(" in output
    assert "shy has no site" in output and "`when` said no" in output and "which no pass changed" in output
    assert "torch.__trace" not in output


def test_other_projects_notice_nothing(tmp_path):
    output = run_pytest(tmp_path, WITHOUT)
    assert "1 failed, 1 passed" in output and "FAILED test_it.py::test_failing" in output, output
    assert "fxgraft:" not in output


def test_a_folder_that_a_wider_fixture_names_lasts_as_long_as_the_fixture(tmp_path):
    output = run_pytest(tmp_path, WITH_FIXTURES)
    assert "5 passed" in output, output
