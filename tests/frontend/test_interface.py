import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from torch import nn
from watching import Watch

import fxgraft as fg
from fxgraft.cache.store import Cache


def eager_backend(*passes, cache=False):
    return fg.Backend(passes, compiler="eager", tune=False, cache=cache)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.label = nn.Linear(4, 4), "a model"

    def forward(self, x, scale=1):
        return self.linear(x).sin() * scale + torch.compiler.is_compiling()

    def twice(self, x):
        return self(self(x))


def is_compiled(call, model):
    x = torch.randn(2, 4)
    return torch.allclose(call(x), model.linear(x).sin() + 1)


def test_it_is_the_same_module_and_the_original_stays_eager():
    model = Model()
    fast = fg.compile(model, eager_backend())
    assert isinstance(fast, Model)
    assert (list(fast.state_dict()), repr(fast)) == (list(model.state_dict()), repr(model))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    fast.label = "another"
    fast.eval().load_state_dict(Model().state_dict())
    assert (model.label, model.training) == ("another", False)
    assert is_compiled(fast, model)
    assert is_compiled(fast.forward, model)
    assert not is_compiled(model, model)


def test_methods_that_call_the_module_run_compiled_code():
    model, x = Model(), torch.randn(2, 4)
    torch.testing.assert_close(fg.compile(model, eager_backend()).twice(x), model(model(x) + 1) + 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    fast = fg.compile(Model(), eager_backend())
    other = duplicate(fast)
    assert other.linear.weight is not fast.linear.weight
    assert is_compiled(other, fast)


def test_it_can_be_part_of_a_larger_model_and_be_compiled_again():
    model = Model()
    fast = fg.compile(model, eager_backend())
    assert is_compiled(nn.Sequential(fast), model)
    assert is_compiled(torch.compile(nn.Sequential(fast), backend="eager"), model)
    assert is_compiled(fg.compile(fast, eager_backend()), model)


def test_functions_and_methods():
    model = Model()
    assert is_compiled(fg.compile(model.forward, eager_backend()), model)
    assert is_compiled(fg.compile(lambda x: model(x), eager_backend()), model)


def test_many_models_do_not_share_a_limit_on_recompiles():
    for width in range(1, torch._dynamo.config.recompile_limit + 3):
        assert fg.compile(Model(), eager_backend())(torch.ones(4), "x" * width == "").tolist() == [1] * 4


def test_training_follows_eager():
    models, ids = [tiny.Transformer(), tiny.Transformer()], tiny.ids()
    models[1].load_state_dict(models[0].state_dict())
    losses = [[], []]
    for model, seen in zip([models[0], fg.compile(models[1], eager_backend())], losses, strict=True):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            seen.append(model(*ids).square().mean())
            seen[-1].backward()
            optimiser.step()
    torch.testing.assert_close(*losses)


def test_an_error_in_the_model_is_its_own():
    def refuses(x):
        raise KeyError("of the model")

    with pytest.raises(KeyError, match="of the model"):
        fg.compile(refuses, eager_backend())(torch.ones(2))


@pytest.mark.parametrize("warm", [False, True])
@torch.no_grad()
def test_neither_inputs_nor_a_dropped_model_are_kept(tmp_path, warm):
    for _ in range(1 + warm):
        fast, x = fg.compile(Model(), eager_backend(cache=tmp_path)), torch.ones(2, 4)
        fast(x)
    assert fg.starts(fast)[0].warm == warm
    held = weakref.ref(x), weakref.ref(fast.linear.weight)
    del x
    gc.collect()
    assert held[0]() is None
    del fast
    gc.collect()
    assert held[1]() is None


def test_threads_compile_and_call_two_backends(tmp_path):
    rule = fg.Rule(lambda x: x.sin(), lambda x: x.cos(), example=(torch.ones(2),))
    model, backends = Model(), [eager_backend(cache=tmp_path), eager_backend(rule, cache=tmp_path)]

    @torch.no_grad()
    def work(number):
        x = torch.randn(2 + number % 3, 4)
        return compiled[number % 2](x), (torch.cos if number % 2 else torch.sin)(model.linear(x)) + 1

    for _ in ("cold", "warm"):
        compiled = [fg.compile(model, each) for each in backends]
        with ThreadPoolExecutor(4) as pool:
            for actual, expected in pool.map(work, range(16)):
                torch.testing.assert_close(actual, expected)
    assert all(any(each.warm for each in fg.starts(fast)) for fast in compiled)


def settings():
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config
    return [each.get_config_copy() for each in configs], torch.is_grad_enabled(), torch.compiler.is_compiling()


@pytest.mark.parametrize(
    "place", ["fxgraft.capture.reuse.layer_reuse.Template", "fxgraft.backend.Program.link", "fxgraft.cache.store._seal"]
)
@torch.no_grad()
def test_an_interrupt_leaves_no_broken_cache_and_no_changed_setting(tmp_path, monkeypatch, place):
    def interrupt(*args):
        raise KeyboardInterrupt

    model, backend = Model(), eager_backend(cache=tmp_path)
    fg.compile(torch.nn.Tanh(), eager_backend())(torch.ones(1))  # Loads the modules that add to the settings.
    fast, before = fg.compile(model, backend), settings()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(place, interrupt)
        fast(torch.ones(2, 4))
    assert settings() == before
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [
        each.path for each in Cache.of(tmp_path).entries()
    ]
    assert is_compiled(fast, model)
    assert is_compiled(fg.compile(model, backend), model)


ROWS = fg.Dim("rows", 1, 9)


def test_named_sizes_are_compiled_in_the_warm_up_and_leave_no_mark(tmp_path):
    def branches(x):
        return x.sin() if len(x) > 6 else x.cos()

    for warm in (False, True):
        fast = fg.compile(branches, eager_backend(cache=tmp_path), dynamic={"x": {0: ROWS}})
        assert [each.warm for each in fg.warm_up(fast, lambda rows, fast=fast: fast(torch.ones(rows)))] == [warm] * 3
        for rows in range(1, 10):
            x = torch.randn(rows)
            torch.testing.assert_close(fast(x), branches(x))
            assert not vars(x)
        assert len(fg.starts(fast)) == 3


def test_torchs_own_marks_work_too():
    watch = Watch()
    fast = fg.compile(Model(), eager_backend().replace(observer=watch))
    x = torch.ones(3, 4)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=9)
    assert [len(fast(each)) for each in (x, torch.ones(8, 4))] == [3, 8]
    assert watch.graphs == 1


def pair(x, y):
    return x + y["a"][0]


def named(dynamic=None):
    return fg.compile(pair, eager_backend(), dynamic=dynamic or {"x": {0: ROWS}, "y.a.*": {-1: ROWS}})


BAD = {
    "a module or a function": lambda: fg.compile(Model),
    "TorchScript": lambda: fg.compile(torch.jit.ScriptModule()),
    "takes an fg.Backend": lambda: fg.compile(pair, "inductor"),
    "dynamic must be": lambda: named([0]),
    "must map axes": lambda: named({"x": [0]}),
    "the parameters are x, y": lambda: named({"z": {0: ROWS}}),
    "two ranges": lambda: named({"x": {0: ROWS, 1: fg.Dim("rows", 2, 3)}}),
    "min <= max": lambda: fg.Dim("rows", 3, 2),
    "rows is 10 in x, outside": lambda: named()(torch.ones(10), {"a": [torch.ones(10)]}),
    "rows is 3 in x, but 4 in y.a": lambda: named()(torch.ones(3), y={"a": [torch.ones(4)]}),
    "x has 0 dimensions": lambda: named()(torch.ones(()), {}),
    "no call had a tensor": lambda: fg.warm_up(named(), lambda rows: None),
    "needs dimensions": lambda: fg.warm_up(fg.compile(pair), print),
    "what fg.compile returned": lambda: fg.starts(pair),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


def small():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    return model, fg.compile(model, fg.Backend(compiler="eager", cache=False)), torch.randn(2, 4)


def test_a_new_module_of_the_same_class_is_plain_and_its_own():
    model, fast, x = small()
    torch.testing.assert_close(fast[:-1](x), model[:-1](x))
    assert type(type(fast)(nn.Tanh())) is type(fast._replicate_for_data_parallel()) is nn.Sequential
    shallow = copy.copy(fast)
    shallow.note = 1
    assert not hasattr(model, "note")
    torch.testing.assert_close(shallow(x), model(x))


@pytest.mark.parametrize("through_compiled", [False, True])
def test_a_parametrization_that_is_added_later(through_compiled):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = fg.compile(model, fg.Backend(compiler="eager", cache=False))
    fast(x)
    nn.utils.parametrize.register_parametrization(fast if through_compiled else model, "weight", nn.Tanh())
    assert torch.equal(fast.weight, model.parametrizations.weight.original.tanh())
    torch.testing.assert_close(fast(x), x @ model.weight.T + model.bias)


def doubled(x):
    return x + x


def twice(x):
    return x * 2


def test_a_pickle_keeps_the_backend():
    rules = [fg.Rule(doubled, twice), fg.Rule(fg.patterns.gelu_tanh, twice), *fg.default_rules()]
    backend = fg.Backend(
        rules, compiler="eager", split_at=["aten::relu"], lowering=fg.Lowering(decompose=["aten::silu"])
    )
    fast = pickle.loads(pickle.dumps(fg.compile(nn.GELU("tanh"), backend)))
    assert fast(torch.ones(3)).tolist() == [2, 2, 2]


def test_a_warm_up_may_take_more_graphs_than_dynamos_limit():
    runs = []

    def compiler(module, inputs):
        return lambda *args: runs.append(1) or module(*args)

    dims = {"input": {axis: fg.Dim(name, 1, 3) for axis, name in enumerate("abcd")}}
    fast = fg.compile(nn.Tanh(), fg.Backend((), compiler=compiler), dynamic=dims)
    assert len(fg.warm_up(fast, lambda a, b, c, d: fast(torch.ones(a, b, c, d)))) > 8
    runs.clear()
    fast(torch.ones(1, 1, 3, 1))
    assert runs == [1]


def test_a_base_that_registers_its_subclasses_hears_of_no_other():
    names = []

    class Registered(nn.Module):
        def __init_subclass__(cls, *, name):
            names.append(name)

    class Sine(Registered, name="sine"):
        def forward(self, x):
            return x.sin()

    assert fg.compile(Sine(), eager_backend())(torch.zeros(1)) == 0
    assert names == ["sine"]
