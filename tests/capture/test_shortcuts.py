"""A shortcut is taken only where it is shown to be safe, and the oracle sees one that is not."""

import copy
import functools
import gc
import json
import logging
import weakref

import pytest
import torch
from processes import forked
from torch import nn
from typer.testing import CliRunner

import fxgraft as fg
from fxgraft.cli import app


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.linear, self.body, self.average = nn.Linear(4, 4), body, nn.Buffer(torch.ones(4))

    def forward(self, x):
        return self.body(self, self.linear(x))


def stack(body=lambda block, x: x.tanh()):
    return nn.Sequential(*(Block(body) for _ in range(4)))


def quick(**options):
    return fg.Backend(compiler="eager", tune=False, **options)


def tries(block, x):
    try:
        return x * block.gain
    except AttributeError:
        return x


READS = {
    "try": tries,
    "__dict__": lambda block, x: x * block.__dict__.get("gain", 1),
    "vars": lambda block, x: x * len(vars(block)),
    "values": lambda block, x: x * sum(value for value in vars(block).values() if type(value) is int),
    "computed name": lambda block, x: x * getattr(block, "ga" + "in".lower(), 1),
}


@pytest.mark.parametrize("others", [None, 1])
@pytest.mark.parametrize("name", READS)
@torch.no_grad()
def test_a_layer_that_differs_is_traced_however_it_is_read(name, others):
    model, x = stack(READS[name]), torch.randn(2, 4)
    for block in model if others else ():
        block.gain = others
    model[2].gain = 3
    torch.testing.assert_close(fg.compile(model, quick())(x), model(x))


@pytest.mark.parametrize("read", [lambda x: x._base is None, lambda x: x.is_leaf])
def test_a_read_of_a_tensor_that_its_layout_does_not_answer(read):
    class Asks(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if read(x) else 3)

    layers, x = nn.ModuleList(Asks(4, 4) for _ in range(4)), torch.randn(2, 4, requires_grad=True)

    def run(x):
        for at, layer in enumerate(layers):
            x = layer(x.view(2, 4) if at == 2 else x * 1 if at else x)
        return x

    torch.testing.assert_close(fg.compile(run, quick())(x), run(x))


def averages(block, x):
    block.average.data = block.average * 0.9 + x.mean(0)
    return x + block.average


@pytest.mark.parametrize("compile", [fg.compile, functools.partial(torch.compile, backend="fxgraft")])
@torch.no_grad()
def test_an_assignment_to_data_in_a_repeated_layer_is_kept(compile):
    model = stack(averages)
    eager, fast = copy.deepcopy(model), compile(model)
    for rows in (2, 2, 3):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), eager(x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@torch.no_grad()
def test_reuse_can_be_switched_off():
    model, x = stack(), torch.randn(2, 4)
    fast = copy.copy(fg.compile(model, quick(), reuse_layers=False))
    torch.testing.assert_close(fast(x), model(x))
    tally = fg.starts(fast)[0].layers["Block"]
    assert (tally.traced, tally.reused, tally.reason) == (4, 0, "reuse_layers is False")


@pytest.mark.parametrize("place", ["fit", "_stamp", "__init__"])
@torch.no_grad()
def test_an_error_in_a_shortcut_takes_the_long_way_and_says_so(place, monkeypatch):
    monkeypatch.setattr(f"fxgraft.capture.reuse.template.Template.{place}", lambda *args: {}["broken"])
    logged = []
    monkeypatch.setattr(logging.getLogger("fxgraft"), "handlers", [handler := logging.Handler(logging.WARNING)])
    handler.emit = logged.append
    model = stack()
    fast = fg.compile(model, quick(cache=False))
    for rows in (2, 3):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), model(x))
    assert ["broken" in start.no_shortcuts for start in fg.starts(fast)] == [True, True]
    assert len(logged) == 1


@torch.no_grad()
def test_a_torch_that_is_newer_than_those_tested_gets_no_hooks(monkeypatch, tmp_path):
    monkeypatch.setattr("fxgraft._torch.versions._NEWEST_TESTED", (2, 10))
    model, x = stack(), torch.randn(2, 4)
    for _ in range(2):
        fast = fg.compile(model, quick(cache=tmp_path))
        torch.testing.assert_close(fast(x), model(x))
        assert "newer than those tested" in str(*fg.starts(fast))


EDITS = {
    "code": lambda kind: setattr(kind.forward, "__code__", (lambda self, x: x * 7).__code__),
    "method": lambda kind: setattr(kind, "forward", lambda self, x: x * 7),
    "helper": lambda kind: setattr(kind.__base__, "helper", lambda self, x: x * 7),
    "override": lambda kind: setattr(kind, "helper", lambda self, x: x * 7),
}


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_code_that_is_edited_in_a_live_process(edit, warm, inner, tmp_path):
    class Base(nn.Module):
        def helper(self, x):
            return x + 1

    class Net(Base):
        def forward(self, x):
            return self.helper(x)

    model, x = nn.Sequential(Net()) if inner else Net(), torch.ones(3)
    for _ in range(1 + warm):
        fast = fg.compile(model, quick(cache=tmp_path))
        fast(x)
    assert fg.starts(fast)[0].warm == warm
    EDITS[edit](Net)
    assert fast(x).tolist() == fast.forward(x).tolist() == [7, 7, 7]


def test_the_compiled_forward_follows_the_models():
    model, x = nn.Tanh(), torch.ones(3)
    plain = model.forward
    model.forward = lambda x: plain(x) * 2 + torch.compiler.is_compiling()
    fast = fg.compile(model, quick(cache=False))
    torch.testing.assert_close(fast.forward(x), x.tanh() * 2 + 1)
    del model.forward
    torch.testing.assert_close(fast.forward(x), x.tanh())
    compiled = fast.forward
    fast.forward = lambda x: compiled(x) * 3
    torch.testing.assert_close(fast(x), x.tanh() * 3)


def test_a_hook_outlives_the_compiled_object():
    model, seen = nn.Linear(2, 2), []
    fg.compile(model).register_load_state_dict_pre_hook(lambda module, *rest: seen.append(module))
    gc.collect()
    model.load_state_dict(model.state_dict())
    assert seen == [model]


def test_a_graph_module_that_is_recompiled():
    model, x = torch.fx.symbolic_trace(lambda x: torch.sin(x)), torch.ones(2)
    fast = fg.compile(model, quick(cache=False))
    fast(x)
    fast.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
    fast.recompile()
    torch.testing.assert_close([fast(x), model(x)], [x.cos()] * 2)


@pytest.mark.parametrize("grad", [False, True])
def test_a_model_that_was_captured_is_freed(grad, tmp_path):
    model = stack()
    weight = weakref.ref(model[1].linear.weight)
    with torch.set_grad_enabled(grad):
        fg.compile(model, fg.Backend(cache=tmp_path))(torch.ones(2, 4))
    del model
    gc.collect(), gc.collect()
    assert weight() is None


@torch.no_grad()
def test_the_check_sees_a_layer_that_is_wrongly_reused(monkeypatch):
    model, x = stack(READS["__dict__"]), torch.randn(2, 4)
    model[2].gain = 3
    assert fg.check(model, (x,), backend=quick()).ok
    monkeypatch.setattr("fxgraft.capture.reuse.template.first_difference", lambda *args: None)
    report = fg.check(model, (x,), backend=quick())
    assert (report.blame.name, report.blame.where.module) == ("layer reuse", "2")


MODEL = """
import os, torch

@torch.compiler.allow_in_graph
def scaled(x):
    return x * int(os.environ["SHORTCUTS_GAIN"])

def build():
    return lambda x: scaled(x).sin(), (torch.ones(3),)
"""


@torch.no_grad()
def test_the_check_and_the_command_see_a_stale_capture(tmp_path, monkeypatch):
    from fxgraft.cli.models import ModelOptions, load_model

    (tmp_path / "stale_model.py").write_text(MODEL)
    name, backend = f"{tmp_path}/stale_model.py:build", fg.Backend(compiler="eager", cache=tmp_path / "cache")

    def verify():
        done = CliRunner().invoke(
            app, ["cache", "verify", name, "--compiler=eager", f"--dir={backend.cache}", "--json"]
        )
        return done.exit_code, json.loads(done.stdout)["verified"]

    monkeypatch.setenv("SHORTCUTS_GAIN", "2")
    assert verify() == (0, "No capture can be stored, because the graph calls scaled, which Dynamo has not looked into")
    monkeypatch.setattr("fxgraft.frontend.storable._is_opaque", lambda node: False)
    assert verify() == (0, "Verified a new capture, because no capture of this model is stored")
    loaded = load_model(name, ModelOptions())
    fg.compile(loaded.model, backend)(*loaded.args)
    assert verify() == (0, "Verified the stored capture")
    monkeypatch.setenv("SHORTCUTS_GAIN", "3")
    assert verify() == (1, "Verified the stored capture")
    assert fg.check(loaded.model, loaded.args, backend=backend).blame.name == "warm start"


SCRIPT = """
import sys
sys.dont_write_bytecode = True
import pathlib, torch, fxgraft as fg, bystander
if "edit" in sys.argv:
    pathlib.Path(__file__).write_text(pathlib.Path(__file__).read_text() + "# Edited.")
fast = fg.compile(torch.nn.Tanh(), fg.Backend(compiler="eager"))
fast(torch.ones(2))
print(*fg.starts(fast))
"""


def test_every_loaded_file_and_installed_package_is_in_the_key(tmp_path):
    def start(*arguments):
        done = forked(tmp_path / "script.py", *arguments, FXGRAFT_CACHE_DIR=tmp_path / "cache")
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "bystander.py").write_text("LEVEL = 1")
    assert "edited since it was loaded" in start("edit")
    assert [start().split()[0] for _ in range(2)] == ["captured,", "warm"]
    (tmp_path / "bystander.py").write_text("LEVEL = 2")
    assert "bystander.py has changed" in start()
    (tmp_path / "new-1.0.dist-info").mkdir()
    (tmp_path / "new-1.0.dist-info" / "RECORD").write_text("new.py,sha256=0,0")
    assert "an installed package has changed" in start()


RULES = {
    "autocast": lambda op: op.register_autocast("cpu", torch.bfloat16),
    "vmap": lambda op: op.register_vmap(lambda info, dims, x: (x * 5, dims[0])),
}


@pytest.mark.parametrize("rule", RULES)
def test_an_op_that_gains_a_rule(rule, tmp_path):
    @torch.library.custom_op(f"shortcuts::gains_{rule}", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.vmap(triple)(x) if rule == "vmap" else triple(x)

    triple.register_fake(lambda x: torch.empty_like(x))
    for _ in range(2):
        x = torch.randn(2, 3)
        torch.testing.assert_close(fg.compile(model, quick(cache=tmp_path))(x), model(x))
        RULES[rule](triple)
