import os
import subprocess
import sys
import threading

import pytest
import torch

from fxgraft.runtime.fingerprint import Unkeyable, fingerprint, key_of

SOURCE = """
import collections, dataclasses, enum, functools, re, types, torch
import numpy as np

LIMIT = 1
NAMES = {"a", "b", "c"}
TABLE = torch.tensor([1, 2])
ARRAY = np.array([3, 4])
WORD = re.compile("x")
settings = types.SimpleNamespace(depth=1)
counts = collections.defaultdict(int)

class Level(enum.Enum):
    LOW = 1

@functools.cache
def cached():
    return "cached"

def helper(by=1, *, also=1):
    return LIMIT + settings.depth, NAMES, TABLE, ARRAY, WORD, cached(), counts, Level.LOW.value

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
    ("depth=1", "depth=2"),
    ("defaultdict(int)", "defaultdict(list)"),
    ("LOW = 1", "LOW = 2"),
    ('"cached"', '"other"'),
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
    script = f"from fxgraft.runtime.fingerprint import key_of\ns = {{'__name__': 'users_rules'}}\nexec({SOURCE!r}, s)"
    done = subprocess.run(
        [sys.executable, "-c", f"{script}\nprint(key_of(s['value']))"], capture_output=True, text=True
    )
    assert done.stdout.strip() == key(SOURCE), done.stderr


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (lambda: os.environ["X"], "environ"),
        (threading.Lock(), "hidden"),
        (torch.Generator(), "hidden"),
        (iter([]), "hidden"),
    ],
)
def test_what_cannot_be_seen_has_no_key(value, reason):
    assert fingerprint(value) is None
    with pytest.raises(Unkeyable, match=reason):
        key_of(value)
