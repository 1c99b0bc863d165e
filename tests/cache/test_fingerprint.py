import importlib
import math
import os
import subprocess
import sys
import threading
import types
from os.path import getsize
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fxgraft as fg
from fxgraft.cache.fingerprint import Unkeyable, fingerprint, key_of

SOURCE = """
import collections, dataclasses, enum, functools, re, types, torch
import numpy as np

LIMIT = 1
NAMES = {"a", "b", "c"}
TABLE = torch.tensor([1, 2])
ARRAY = np.array([3, 4])
WORD = re.compile("x" * 300 + "z")
settings = types.SimpleNamespace(depth=1)
counts = collections.defaultdict(int)

class Level(enum.Enum):
    LOW = 1
    def shown(self):
        return "shown"

class Gain(float):
    def doubled(self):
        return self * 2

GAIN = Gain(0.5)
TABLE.scale = 3

@functools.cache
def cached():
    return "cached"

def helper(by=1, *, also=1):
    return LIMIT + settings.depth, NAMES, TABLE, ARRAY, WORD, cached(), counts, Level.LOW.value, GAIN

def closed_over(value):
    return lambda: value

@dataclasses.dataclass(slots=True)
class Options:
    size: int = 1

class Base:
    wide = 1
    @staticmethod
    def inherited():
        return "inherited"

class Pass(Base):
    def __init__(self):
        self.state, self.options = [1, {"k": 0.0}], Options()
        self.inner, self.bound = closed_over(1), functools.partial(max, 1)
    @property
    def derived(self):
        return "derived"
    def __call__(self, graph):
        return [helper() for _ in graph]

value = Pass()
"""

EDITS = [
    ("LIMIT = 1", "LIMIT = 2"),
    ("LIMIT = 1", "LIMIT = True"),
    ('"c"}', '"d"}'),
    ("[1, 2]", "[1, 3]"),
    ("[3, 4]", "[3, 5]"),
    ('"x"', '"y"'),
    ('+ "z")', '+ "w")'),
    ("depth=1", "depth=2"),
    ("defaultdict(int)", "defaultdict(list)"),
    ("LOW = 1", "LOW = 2"),
    ('"cached"', '"other"'),
    ('"shown"', '"other"'),
    ("self * 2", "self * 3"),
    ("Gain(0.5)", "Gain(0.25)"),
    ("scale = 3", "scale = 4"),
    ("by=1", "by=2"),
    ("also=1", "also=2"),
    ("LIMIT + settings", "LIMIT - settings"),
    ("closed_over(1)", "closed_over(2)"),
    ("Options()", "Options(2)"),
    ("wide = 1", "wide = 2"),
    ('"inherited"', '"other"'),
    ('"derived"', '"other"'),
    ("0.0", "-0.0"),
    ("max, 1", "min, 1"),
    ("max, 1", "max, 2"),
]


def key(source):
    scope = {"__name__": "users_rules"}
    exec(source, scope)
    return key_of(scope["value"])


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_each_thing_that_is_reached_counts(old, new):
    assert SOURCE.count(old) == 1
    assert key(SOURCE.replace(old, new)) != key(SOURCE)


def test_comments_and_what_is_not_reached_do_not_count():
    assert key(f"# A comment.\nOTHER = 1\n{SOURCE}") == key(SOURCE)


def test_another_process_gets_the_same_key():
    script = f"from fxgraft.cache.fingerprint import key_of\ns = {{'__name__': 'users_rules'}}\nexec({SOURCE!r}, s)"
    done = subprocess.run(
        [sys.executable, "-c", f"{script}\nprint(key_of(s['value']))"], capture_output=True, text=True
    )
    assert done.stdout.strip() == key(SOURCE), done.stderr


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (lambda: os.environ["X"], "environ"),
        (lambda: torch.load("scales.pt"), "load"),
        (lambda: np.loadtxt("scales.txt"), "loadtxt"),
        (lambda: Path("fast").exists(), "exists"),
        (lambda: os.cpu_count(), "uses os"),
        (lambda: getsize("scales.pt"), "genericpath"),
        (lambda: subprocess.check_output("hostname"), "subprocess"),
        (threading.Lock(), "hidden"),
        (torch.Generator(), "hidden"),
        (iter([]), "hidden"),
    ],
)
def test_what_cannot_be_seen_has_no_key(value, reason):
    assert fingerprint(value) is None
    with pytest.raises(Unkeyable, match=reason):
        key_of(value)


def test_an_op_keeps_its_key_when_torch_makes_a_new_object_for_it():
    @fg.op("fingerprints::double")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    before = key_of(double)
    del torch.ops.fingerprints.double  # As happens when the library of an earlier registration is collected.
    assert key_of(double) == before


def imports_inside():
    from math import gain

    return gain


@pytest.mark.parametrize(
    ("function", "module", "name", "first", "second"),
    [
        (lambda: "--fast" in sys.argv, sys, "argv", ["run"], ["run", "--fast"]),
        (lambda: math.gain, math, "gain", 1.0, 2.0),
        (imports_inside, math, "gain", 1.0, 2.0),
        (lambda: torch.nn.functional.gain, F, "gain", 1.0, 2.0),
        (lambda x: F.silu(x), F, "silu", F.silu, F.gelu),
        (lambda x: F.silu(x), F, "silu", lambda x: x, lambda x: -x),
        (lambda: torch.backends.cudnn.benchmark, torch.backends.cudnn, "benchmark", True, False),
    ],
)
def test_what_is_read_from_a_library_counts(function, module, name, first, second, monkeypatch):
    keys = []
    for value in (first, second, first):
        monkeypatch.setattr(module, name, value, raising=False)
        keys.append(key_of(function))
    assert keys[0] == keys[2] != keys[1]


def test_plain_use_of_libraries_has_a_key():
    def uses(x):
        print(np.sqrt(math.pi), np.float32, torch.finfo(torch.float32), sys.maxsize, file=sys.stderr)
        return torch.ops.aten.add.Tensor(torch.nn.functional.max_pool2d(x, 2), torch.linalg.norm(x))

    assert key_of(uses) == key_of(uses)


def test_a_users_module_with_the_name_of_one_of_pythons_is_read(tmp_path, monkeypatch):
    keys = set()
    for gain in (1, 2):
        module = types.ModuleType("trace")
        module.__file__ = str(tmp_path / "trace.py")
        monkeypatch.setitem(sys.modules, "trace", module)
        exec(f"def helper():\n    return {gain}", vars(module))
        keys.add(key_of(module.helper))
    assert len(keys) == 2


@pytest.mark.parametrize("line", ["from rules_pkg import helper", "from . import helper", "import rules_pkg.helper"])
def test_an_import_inside_a_function_is_followed(line, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "rules_pkg").mkdir()
    (tmp_path / "rules_pkg" / "__init__.py").write_text(f"def run():\n    {line}\n")
    monkeypatch.syspath_prepend(tmp_path)
    keys = set()
    for gain in (1, 2):
        (tmp_path / "rules_pkg" / "helper.py").write_text(f"GAIN = {gain}")
        importlib.invalidate_caches()
        keys.add(key_of(importlib.import_module("rules_pkg").run))
        del sys.modules["rules_pkg"], sys.modules["rules_pkg.helper"]
    assert len(keys) == 2
