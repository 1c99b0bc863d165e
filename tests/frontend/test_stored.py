"""What is stored beyond plain modules, and which of Dynamo's unguarded assumptions make a miss."""

import abc
import collections
import importlib.util
import os
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxgraft as fg

Pair = collections.namedtuple("Pair", "first second")
LIMITS = torch.finfo(torch.float16)


@pytest.fixture
def start(tmp_path):
    def start(program, *passes):
        fast, x = (
            fg.compile(program, fg.Backend(passes, compiler="eager", cache=tmp_path / "cache")),
            torch.randn(1, 2, 4),
        )
        torch.testing.assert_close(fast(x), program(x))
        return fg.starts(fast)[0]

    return start


@pytest.mark.parametrize("program", [lambda x: Pair(x + 1, x * 2), lambda x: x / np.sqrt(4), lambda x: x + LIMITS.eps])
def test_ordinary_code_is_stored(start, program):
    assert [start(program).warm for _ in range(2)] == [False, True]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_values_of_a_rules_example_do_not_count(start, device):
    def rule():
        return fg.Rule(lambda x: x.neg().neg(), lambda x: x * 1, example=(torch.randn(3, device=device),))

    assert [start(torch.nn.Tanh(), rule()).warm for _ in range(2)] == [False, True]


def test_the_precision_of_products(start):
    assert not start(torch.nn.Tanh()).warm
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        assert [start(torch.nn.Tanh()).warm for _ in range(2)] == [False, True]
    finally:
        products.fp32_precision = before


def test_a_result_that_is_assumed_to_be_constant(start, monkeypatch):
    @torch.compiler.assume_constant_result
    def amount():
        return len(os.environ["STORED_TEST"])

    for text in "a", "ab":
        monkeypatch.setenv("STORED_TEST", text)
        assert "assumed to be constant" in start(lambda x: x + amount()).not_stored


def test_functions_of_torchs_that_share_their_code(start):
    for pool in F.max_pool1d, F.adaptive_max_pool1d:
        assert not start(lambda x: pool(x, 1)).warm  # noqa: B023


def test_an_op_that_is_registered_later(start):
    def program(x):
        return x + hasattr(torch.ops.stored_test, "fast")

    start(program)
    library = torch.library.Library("stored_test", "FRAGMENT")
    library.define("fast(Tensor x) -> Tensor")
    assert not start(program).warm


def test_a_package_that_is_installed_later(start, tmp_path, monkeypatch):
    def program(x):
        return x + (importlib.util.find_spec("stored_test_package") is not None)

    monkeypatch.syspath_prepend(tmp_path)
    start(program)
    (tmp_path / "stored_test_package.py").touch()
    importlib.invalidate_caches()
    assert not start(program).warm


def test_a_patch_on_a_method_of_tensors(start, monkeypatch):
    def program(x):
        return x.sinh()

    start(program)
    monkeypatch.setattr(torch.Tensor, "sinh", lambda self: self.cosh(), raising=False)
    assert not start(program).warm


def test_a_class_that_is_only_asked_about(start):
    first, second = type("First", (), {}), type("Second", (), {})
    given = first()
    for kind in first, second:
        assert not start(lambda x: x + isinstance(given, kind)).warm  # noqa: B023


def test_a_class_that_is_registered_with_an_abstract_one(start):
    class Abstract(abc.ABC):  # noqa: B024
        pass

    given = types.SimpleNamespace()

    def program(x):
        return x + isinstance(given, Abstract)

    start(program)
    Abstract.register(types.SimpleNamespace)
    assert not start(program).warm


def test_a_collective_is_stored_for_its_group(start):
    def program(x):
        y = x / group.size()
        dist.all_reduce(y, group=group)
        return y

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        group = dist.new_group([0, 1])
        assert [start(program).warm for _ in range(2)] == [False, True]
        group = dist.new_group([0])
        assert not start(program).warm
    finally:
        dist.destroy_process_group()
