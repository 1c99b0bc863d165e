"""A second `fg.compile` of a model finds the first one's capture, unless anything that it depends on has changed.

Each program is imported afresh from its text, so that it shares no object with the one that filled the cache.
"""

import contextlib
import importlib
import sys

import pytest
import torch
from processes import cold_then_warm
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxgraft as fg
from fxgraft.cache import machine
from fxgraft.cache.store import Cache

HELPERS = """
import functools

OFFSET = 1.0

def shift(x, by=1, *, times=1):
    return (x + by * OFFSET) * times

@functools.lru_cache
def remembered():
    return 1
"""

PROGRAM = """
import dataclasses, enum, functools, math, os, re, types
import torch
import torch.nn.functional as F
from torch import nn
import fxgraft as fg
import warm_helpers

GAIN = 1
TABLE = {"a": [1, 2]}
ROW = torch.ones(4)
NAME = re.compile("a+")

class Mode(enum.Enum):
    ON = 1

@dataclasses.dataclass(frozen=True)
class Frozen:
    value: int = 1

class Config:
    wide = 1
    def __init__(self):
        self.scale = 1.5
    @property
    def derived(self):
        return 1
    def __getattr__(self, name):
        if name == "absent":
            return 1
        raise AttributeError(name)

def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 0
    return wrapper

def adder(amount):
    return lambda x: x + amount

def scaled(factor):
    return lambda method: lambda *args: method(*args) * factor

class Settings:
    depth = 1

@dataclasses.dataclass
class MadeInForward:
    dtype: torch.dtype = torch.float32
    gains: tuple = (1, 1)
    settings: type = Settings
    def finish(self, x, last=torch.neg):
        return last(x).to(self.dtype).float() * self.gains[1] + self.settings.depth
    @scaled(1)
    def __call__(self, x):
        return self.finish(x)

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

@fg.op("warm::own")
def own(x: torch.Tensor, by: int = 1) -> torch.Tensor:
    return x + by

@torch.library.custom_op("warm::stock", mutates_args=())
def stock(x: torch.Tensor) -> torch.Tensor:
    return x[:2] * 1

stock.register_fake(lambda x: x.new_empty(x[:2].shape))

class Base(nn.Module):
    lift = 0
    def finish(self, x):
        return x - 1

class Layer(Base):
    def __init__(self, config):
        super().__init__()
        self.config, self.linear, self.act = config, nn.Linear(4, 4), F.relu
        self.add, self.frozen, self.bound = adder(1), Frozen(), functools.partial(torch.mul, other=1)

    @decorated
    def forward(self, x):
        from warm_helpers import remembered
        x = self.act(self.linear(x)) * self.config.scale + self.training + self.config.wide + self.config.derived
        x = warm_helpers.shift(self.add(x)) * GAIN + sum(TABLE["a"]) + ROW + Mode.ON.value + self.frozen.value
        x = self.bound(x) + remembered() + self.config.absent + math.sqrt(4) + bool(NAME.match("a"))
        x = x + int(os.environ.get("WARM_TEST", "0")) + torch.tensor([1.0, 2, 3, 4])
        x = MadeInForward()(x) + self.lift + getattr(warm_helpers, "EXTRA", 0) + int(os.getenv("WARM_SET"))
        return self.finish(Twice.apply(x.sin().cos())).to(self.linear.weight.dtype)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(Config()) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return own(x), stock(x).sum(0) + len(stock(x)), torch.ones(1)

def amount():
    return 0

class Grafter:
    def __init__(self):
        self.extra = 0
    def replace(self, x):
        return x.cos() + amount() + self.extra + held(x) * 0 + (held(x) - x)

held = adder(0)
grafter = Grafter()
rule = fg.Rule(lambda x: x.cos(), lambda x: grafter.replace(x), example=(torch.ones(3),), name="graft")
backend = fg.Backend([rule], compiler="eager", tune=False)
torch.manual_seed(0)
model = Model().eval()
x = torch.randn(3, 4)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("WARM_SET", "0")
        patch.setattr(sys, "dont_write_bytecode", True)
        assert not start(load(folder, cache="filled"))[1].warm
        yield folder


def load(folder, old="", new="", after="", cache=None):
    """The program with one edit. Unless `cache` names a folder, it gets a copy of the filled one."""
    assert not old or (HELPERS + PROGRAM).count(old) == 1
    for name, text in {"warm_helpers": HELPERS, "warm_program": PROGRAM + after}.items():
        (folder / f"{name}.py").write_text(text.replace(old, new))
    importlib.invalidate_caches()
    for name in ("warm_helpers", "warm_program"):
        if (program := sys.modules.get(name)) is None:
            program = importlib.import_module(name)
        else:  # Dynamo remembers each module by its name, so the object must stay.
            for each in [each for each in vars(program) if not each.startswith("__")]:
                delattr(program, each)
            importlib.reload(program)
    if cache is None:
        Cache.of(folder / "copy").clear()
        for entry in Cache.of(folder / "filled").entries():
            copy = folder / "copy" / entry.kind / entry.path.name
            copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.write_bytes(entry.path.read_bytes())
            copy.chmod(0o600)
    for name, text in {"warm_helpers": HELPERS, "warm_program": PROGRAM}.items():
        (folder / f"{name}.py").write_text(text)  # The edit must be seen without its file, as in a notebook.
    program.backend = program.backend.replace(cache=folder / (cache or "copy"))
    return program


def start(program):
    fast = fg.compile(program.model, program.backend)
    with torch.no_grad():
        return fast(program.x), fg.starts(fast)[0], fast


def eager(program):
    with torch.no_grad():
        return program.model(program.x)


def test_the_same_program_starts_warm_with_other_weights_and_inputs(home, monkeypatch):
    monkeypatch.setenv("WARM_UNRELATED", "1")
    program = load(home)
    program.model.load_state_dict(program.Model().state_dict())
    program.x = torch.randn(3, 4)
    result, how, _ = start(program)
    assert how.warm, how
    torch.testing.assert_close(result, eager(program))


EDITS = {
    "forward": ("x.sin().cos()", "x.tanh().cos()"),
    "base class": ("return x - 1", "return x - 2"),
    "new method": ("    @decorated", "    def finish(self, x):\n        return x\n    @decorated"),
    "decorator": ("function(*args) + 0", "function(*args) + 1"),
    "helper": ("(x + by * OFFSET)", "(x - by * OFFSET)"),
    "helper's global": ("OFFSET = 1.0", "OFFSET = 2.0"),
    "default": ("by=1, *", "by=2, *"),
    "keyword default": ("times=1", "times=2"),
    "a field's dtype": ("dtype = torch.float32", "dtype = torch.bfloat16"),
    "a field's tuple": ("(1, 1)", "(1, 2)"),
    "a field's class": ("depth = 1", "depth = 2"),
    "a function as a default": ("last=torch.neg", "last=torch.abs"),
    "a decorator's argument": ("@scaled(1)", "@scaled(2)"),
    "a subclass's new attribute": ("class Layer(Base):", "class Layer(Base):\n    lift = 1"),
    "a module's new attribute": ("OFFSET = 1.0", "OFFSET = 1.0; EXTRA = 1"),
    "cached helper": ("remembered():\n    return 1", "remembered():\n    return 2"),
    "global": ("GAIN = 1", "GAIN = 2"),
    "table": ("[1, 2]}", "[1, 3]}"),
    "global tensor": ("ROW = torch.ones(4)", "ROW = torch.zeros(4)"),
    "regular expression": ('"a+"', '"b+"'),
    "enum": ("ON = 1", "ON = 2"),
    "dataclass": ("value: int = 1", "value: int = 2"),
    "config": ("self.scale = 1.5", "self.scale = 2.5"),
    "class attribute": ("wide = 1", "wide = 2"),
    "property": ("derived(self):\n        return 1", "derived(self):\n        return 2"),
    "__getattr__": ('"absent":\n            return 1', '"absent":\n            return 2'),
    "closure": ("adder(1)", "adder(2)"),
    "partial": ("other=1", "other=2"),
    "activation": ("F.relu", "F.silu"),
    "builtin": ("torch.mul", "torch.add"),
    "shadowed builtin": ("GAIN = 1", "GAIN = 1; sum = max"),
    "shadowed module": ("GAIN = 1", "GAIN = 1; math = types.SimpleNamespace(sqrt=abs)"),
    "autograd function": ("return x * 2", "return x * 3"),
    "depth": ("range(2)", "range(3)"),
    "train mode": (".eval()", ""),
    "input's shape": ("randn(3, 4)", "randn(5, 4)"),
    "op's body": ("return x + by", "return x[:1] - by"),
    "op's schema": ("by: int = 1", "by: float = 2.5"),
    "stock op's fake": (
        "x[:2] * 1\n\nstock.register_fake(lambda x: x.new_empty(x[:2]",
        "x[:1] * 1\n\nstock.register_fake(lambda x: x.new_empty(x[:1]",
    ),
}
ADDITIONS = {
    "hook": "model.layers[1].linear.register_forward_hook(lambda module, args, result: result + 1)",
    "pre-hook": "model.layers[1].register_forward_pre_hook(lambda module, args: args[0] + 1)",
    "hook on the model": "model.register_forward_hook(lambda module, args, result: result[0])",
    "one layer's mode": "model.layers[1].train()",
    "one layer's config": "model.layers[1].config.scale = 3.0",
    "attribute over the class's": "model.layers[1].config.wide = 3",
    "attribute over __getattr__": "model.layers[1].config.absent = 3",
    "method on an instance": "model.layers[1].finish = torch.sin",
    "forward on an instance": "model.layers[1].linear.forward = torch.sin",
    "no bias": "model.layers[1].linear.bias = None",
    "dtype": "model.double(); x = x.double()",
}


CAPTURED_AGAIN = {"new method", "a subclass's new attribute", "a module's new attribute", "depth", "train mode"}
CAPTURED_AGAIN |= {"shadowed builtin", "shadowed module", "op's body", "op's schema", "stock op's fake"}
"""The other edits change a value alone, and the next test captures each addition."""


def without_capturing(program):
    """Run the stored capture if it is taken to hold, and else run eagerly."""
    fast = fg.compile(program.model, program.backend)
    with torch.no_grad(), torch.compiler.set_stance("eager_on_recompile"):
        return fast(program.x), fg.starts(fast)


def test_a_stored_capture_runs_where_no_new_one_may_be_made(home):
    assert [how.warm for how in without_capturing(load(home))[1]] == [True]


@pytest.mark.parametrize("name", [*EDITS, *ADDITIONS])
def test_a_change_to_the_program_is_seen(home, name):
    before = eager(load(home))
    program = load(home, *EDITS.get(name, ("", "")), after=ADDITIONS.get(name, ""))
    run = start if name in CAPTURED_AGAIN else without_capturing
    torch.testing.assert_close(run(program)[0], eager(program))
    with pytest.raises((AssertionError, TypeError)):
        torch.testing.assert_close(eager(program), before)


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_change_after_a_warm_start_is_seen(home, name):
    program = load(home)
    _, how, fast = start(program)
    assert how.warm
    exec(ADDITIONS[name], vars(program))
    with torch.no_grad():
        torch.testing.assert_close(fast(program.x), eager(program))


RULE_EDITS = {
    "helper": ("amount():\n    return 0", "amount():\n    return 1"),
    "closure": ("adder(0)", "adder(3)"),
    "state": ("self.extra = 0", "self.extra = 1"),
    "method": ("x.cos() + amount()", "x.sin() + amount()"),
    "option": ("tune=False", "tune=False, split_at=[own]"),
}


@pytest.mark.parametrize("name", RULE_EDITS)
def test_a_change_to_the_backend_is_seen(home, name):
    program = load(home, *RULE_EDITS[name])
    result, how, _ = start(program)
    assert how.misses == [f"the backend has changed ({'split_at' if name == 'option' else 'the pass graft'})"]
    assert torch.allclose(result[0], eager(program)[0], atol=1e-4) == (name == "option")


@contextlib.contextmanager
def default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def patched(*arguments, method="setattr"):
    with pytest.MonkeyPatch.context() as patch:
        getattr(patch, method)(*arguments)
        yield


@contextlib.contextmanager
def another_rank():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


SURROUNDINGS = {
    "default dtype": default_dtype,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "global hook": lambda: torch.nn.modules.module.register_module_forward_pre_hook(lambda _, args: args[0] + 1),
    "environment": lambda: patched("WARM_TEST", "1", method="setenv"),
    "getenv": lambda: patched("WARM_SET", "1", method="setenv"),
    "patched torch": lambda: patched(torch.nn.Linear, "forward", lambda self, x: x),
    "patched function": lambda: patched(torch.nn.functional, "linear", lambda x, weight, bias: x),
    "torch's version": lambda: patched(torch, "__version__", type(torch.__version__)(f"{torch.__version__}.1")),
    "rank": another_rank,
    "CPU": lambda: patched(machine, "_cpu", lambda: "another"),
    "torch's config": lambda: torch._inductor.config.patch(freezing=True),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_change_around_the_program_is_seen(home, name):
    program = load(home)
    with SURROUNDINGS[name]():
        result, how, _ = start(program)
        assert not how.warm
        torch.testing.assert_close(result, eager(program), **({"atol": 0.1, "rtol": 0} if name == "autocast" else {}))


@pytest.mark.parametrize("kind", ["start", "graph"])
def test_a_damaged_entry_is_a_miss_and_is_made_again(home, kind):
    program = load(home)
    for path in (home / "copy" / kind).iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    result, how, _ = start(program)
    assert not how.warm
    torch.testing.assert_close(result, eager(program))
    assert start(program)[1].warm


def test_a_cache_that_cannot_be_written_does_no_harm(home):
    program = load(home, cache="warm_program.py/below")
    torch.testing.assert_close(start(program)[0], eager(program))


def test_a_rule_that_cannot_be_keyed_is_not_stored(home):
    edit = "amount():\n    return 0", "amount():\n    return len(os.getenv('WARM_RULE', ''))"
    assert "getenv" in start(load(home, *edit))[1].not_stored


def test_stored_captures_serve_later_calls_too(tmp_path):
    def compiled():
        return fg.compile(torch.nn.Tanh(), fg.Backend((), compiler="eager", cache=tmp_path))

    first, second = compiled(), compiled()
    for size in (3, 4, 5):
        first(torch.ones(size))
    for x in (torch.randn(2, 2), torch.randn(3), torch.randn(9), torch.randn(2, 2), torch.randn(11)):
        torch.testing.assert_close(second(x), x.tanh())
    assert [each.warm for each in fg.starts(second)] == [False, True]


def test_writes_and_other_effects_happen_after_a_warm_start(tmp_path):
    def step(x, total, log):
        log.append(x + 1)
        log.append(total.add_(x).to(x.device))
        return total * 2

    for warm in (False, True):
        fast, total, log = fg.compile(step, fg.Backend(compiler="eager", cache=tmp_path)), torch.ones(2), []
        assert fast(torch.ones(2), total, log).tolist() == [4, 4]
        assert (total.tolist(), log[0].tolist(), fg.starts(fast)[0].warm) == ([2, 2], [2, 2], warm)
        assert total._version
        assert log[1] is total
        assert fast(total, total, []).tolist() == [8, 8]


SCRIPT = """
import sys, torch, tiny, fxgraft as fg
model, ids = tiny.Transformer(2, fused=True), tiny.ids()
fast = fg.compile(model, fg.Backend(tune=False))
with torch.no_grad():
    torch.testing.assert_close(fast(*ids), model(*ids), atol=1e-4, rtol=1e-4)
print(fg.starts(fast)[0].warm, "torch._inductor.compile_fx" in sys.modules)
"""


def test_a_new_process_runs_inductors_code_without_inductor(tmp_path):
    assert cold_then_warm(tmp_path, SCRIPT) == ["False True", "True False"]


def test_a_class_attribute_that_was_the_same_object_as_another_classs(tmp_path):
    def layer(times):
        return type("Layer", (torch.nn.Module,), {"times": times, "forward": lambda self, x: x * self.times})()

    backend = fg.Backend(compiler="eager", cache=tmp_path)
    for second, warm in [(2, False), (2, True), (3, False)]:
        fast = fg.compile(torch.nn.Sequential(layer(2), layer(second)), backend)
        assert fast(torch.ones(1)) == 2 * second
        assert fg.starts(fast)[0].warm == warm


def step(cache, window):
    cache.mul_(2)
    return cache + window


def test_inputs_that_come_to_share_storage(tmp_path):
    """The first start is cold, and the second warm."""
    for warm in (False, True):
        fast = fg.compile(step, fg.Backend(cache=tmp_path))
        assert fast(torch.ones(4), torch.ones(4)).tolist() == [3] * 4
        cache = torch.ones(4)
        assert fast(cache, cache.view(4)).tolist() == [4] * 4
        assert cache.tolist() == [2] * 4
        assert fg.starts(fast)[0].warm == warm


def test_a_model_that_ddp_cuts_at_its_buckets(tmp_path):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3))), torch.randn(2, 600)
    backend = fg.Backend(compiler="eager", tune=False, cache=tmp_path)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for _ in range(2):
            fast = fg.compile(model, backend)
            with torch.no_grad():
                torch.testing.assert_close(torch.nn.parallel.DistributedDataParallel(fast)(x), model(x))
            assert "buckets" in fg.starts(fast)[0].not_stored
    finally:
        torch.distributed.destroy_process_group()
