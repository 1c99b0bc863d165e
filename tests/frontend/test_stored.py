"""What is stored beyond plain modules, and which of Dynamo's unguarded assumptions make a miss."""

import abc
import collections
import importlib.util
import os
import sys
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


@pytest.mark.parametrize("wrap", [int, torch.tensor])
def test_a_function_that_is_assumed_to_be_constant_is_called_again(start, monkeypatch, wrap):
    class Model(torch.nn.Module):
        @torch.compiler.assume_constant_result
        def amount(self, name):
            return wrap(len(os.environ[name]))

        def forward(self, x):
            return x + self.amount("STORED_TEST") + twice(self, name="STORED_TEST")

    twice = torch.compiler.assume_constant_result(lambda model, name: model.amount(name) * 2)
    for text, warm in [("a", False), ("b", True), ("ab", False), ("a", True)]:
        monkeypatch.setenv("STORED_TEST", text)
        assert (how := start(Model())).warm == warm, how
        assert text != "ab" or "Model.amount, which is assumed to be constant, has changed" in how.outcome


def test_an_assumed_constant_that_comes_from_a_tensor_made_in_the_call(start):
    total = torch.compiler.assume_constant_result(lambda x: x.numel())
    assert "is given a Tensor made in the call" in start(lambda x: x + total(x.sin())).not_stored


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_both_branches_of_a_cond(tmp_path, compiler):
    def program(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    for warm in (False, True):
        fast = fg.compile(program, fg.Backend(compiler=compiler, cache=tmp_path))
        for x in torch.ones(2), -torch.ones(2):
            torch.testing.assert_close(fast(x), program(x))
        assert [start.warm for start in fg.starts(fast)] == [warm], fg.starts(fast)


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_that_are_views_of_an_input(tmp_path, dynamic):
    def program(x):
        return x[1:].t(), x + 1, x.view(-1)[x.shape[0] :].detach()

    for warm in (False, True):
        fast, x = fg.compile(program, fg.Backend(compiler="eager", cache=tmp_path), dynamic=dynamic), torch.randn(9, 3)
        for part in x[2:6], x[4 - dynamic : 8]:
            torch.testing.assert_close(results := fast(part), program(part))
            assert [result._base is x for result in results[:2]] == [True, False]
            assert results[2].data_ptr() == program(part)[2].data_ptr()
        assert [start.warm for start in fg.starts(fast)] == [warm]


class Scaled(torch.Tensor):
    """Integers with a scale, which take part in products as a quantised weight does."""

    gain = 1

    def __new__(cls, codes, scale, options):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, strides=codes.stride(), dtype=scale.dtype)

    def __init__(self, codes, scale, options):
        self.codes, self.scale, self.options = codes, scale, options

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.options

    @staticmethod
    def __tensor_unflatten__(inner, options, *layout):
        return Scaled(inner["codes"], inner["scale"], options)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Scaled(args[0].codes, args[0].scale, args[0].options)
        return op(args[0], (args[1].codes - args[1].options["zero"][0]) * args[1].scale * cls.gain)


def test_weights_of_a_tensor_subclass(start, monkeypatch):
    def model(zero):
        weight = Scaled(torch.randint(9, (4,)), torch.rand(()), {"zero": [zero]})
        return lambda x: torch.mul(x, weight)

    assert [start(model(zero)).warm for zero in (0, 0, 1)] == [False, True, False]
    monkeypatch.setattr(Scaled, "gain", 2)
    assert "Scaled), or its code, has changed" in start(model(0)).outcome


PACKAGE = """
import torch
library, GAIN = torch.library.Library("packaged", "DEF"), 2
library.define("widen(Tensor x) -> Tensor")
library.impl("widen", lambda x: x * GAIN, "CompositeImplicitAutograd")
widen = torch.ops.packaged.widen
"""


def test_a_subclass_that_calls_a_packages_composite_op(start, monkeypatch, tmp_path):
    (site := tmp_path / "site" / "packaged-1.dist-info").mkdir(parents=True)
    (site / "RECORD").write_text("packaged.py,sha256=0,1")
    (site.parent / "packaged.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(site.parent)
    widen = (package := importlib.import_module("packaged")).widen
    monkeypatch.setitem(sys.modules, "packaged", sys.modules.pop("packaged"))

    class Packaged(Scaled):
        @staticmethod
        def __tensor_unflatten__(inner, options, *layout):
            return Packaged(inner["codes"], inner["scale"], options)

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            if op is torch.ops.aten.detach.default:
                return Packaged(args[0].codes, args[0].scale, args[0].options)
            return op(args[0], widen(args[1].codes) * args[1].scale)

    weight = Packaged(torch.randint(9, (4,)), torch.rand(()), {})
    for package.GAIN, warm in [(2, False), (2, True), (3, False)]:
        assert (how := start(lambda x: torch.mul(x, weight))).warm == warm, how


def test_a_miss_names_the_function_or_the_setting(start, monkeypatch):
    def model(body):
        monkeypatch.setitem(sys.modules, "stored_test", types.ModuleType("stored_test"))
        scope = vars(sys.modules["stored_test"])
        exec(f"def helper(x): return {body}\ndef program(x): return helper(x)", scope)
        return lambda x: scope["program"](x)

    assert start(model("x + 1")).not_stored is None
    assert start(model("x + 2")).misses == ["the code of helper in <string> has changed"]
    with torch._dynamo.config.patch(specialize_int=True):
        assert "(torch._dynamo.config.specialize_int)" in start(model("x + 2")).outcome


def test_a_miss_after_a_warm_start_names_its_cause(tmp_path):
    for dtypes in [torch.float32], [torch.float32, torch.float64]:
        fast = fg.compile(torch.nn.Tanh(), fg.Backend(compiler="eager", cache=tmp_path))
        for dtype in dtypes:
            fast(torch.ones(2, dtype=dtype))
    assert [start.outcome for start in fg.starts(fast)] == ["warm start", "captured, because args[0] has changed"]


def test_another_thread_count_is_a_miss_only_for_what_depends_on_it(start):
    cube, before = torch.ones(1, 1, 1, 1, 1), torch.get_num_threads()
    programs = [torch.nn.Tanh(), lambda x: F.conv3d(x[None, None], cube)]
    list(map(start, programs))
    torch.set_num_threads(before + 1)
    try:
        assert [start(program).warm for program in programs] == [True, False]
    finally:
        torch.set_num_threads(before)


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
