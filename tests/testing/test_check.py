"""What a report holds, and that a check leaves no trace."""

import argparse
import collections
import inspect
import pickle
import random
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from testing.small_model import build, check, innocents, rms_norm, swiglu
from torch import Tensor, nn

import fxgraft as fg


def gated(x):
    return F.silu(x) * x.cos()


GATE = fg.Rule(fg.patterns.swiglu, swiglu)


def test_a_right_model(capfd):
    idle = fg.Rule(lambda x: x.sin().sin(), lambda x: x, name="idle")
    report = check(*build(layers=4), *innocents(), idle, expect={swiglu: 4}, forbid=["aten::silu"])
    report.assert_ok()
    assert (report.blame, report.failures, report.missing, report.forbidden) == (None, [], [], [])
    assert report.matches == {"swiglu": 4, "shifted": 4, "idle": 0}
    assert report.unique_pieces < report.pieces
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_right_rules_raise_no_alarm_in_any_dtype(dtype):
    report = check(tiny.Transformer(layers=1).to(dtype), tiny.ids(), *fg.default_rules(), GATE, grad=True)
    assert report.ok and [report.matches[name] for name in ("rms_norm", "attention", "swiglu")] == [3, 1, 1]


def test_the_values_of_a_site_are_not_kept():
    seen, alive = [], []

    @fg.op("small::watched")
    def watched(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    @watched.kernel("cpu")
    def _(gate, up):
        seen.append(weakref.ref(gate))
        alive.append(len({id(tensor) for reference in seen if (tensor := reference()) is not None}))
        return F.silu(gate) * up

    report = check(*build(layers=8), fg.Rule(fg.patterns.swiglu, watched))
    assert report.ok and len(seen) >= 16 and max(alive) <= 2


def test_each_stage_is_frozen():
    (graph,) = check(*build(), *innocents()).graphs

    def count(op, *modules):
        return [len(fg.graph.find_all(each, op)) for each in modules]

    stages = graph.captured, graph.lowered, graph.before["swiglu"], graph.after["swiglu"], graph.final
    assert count("aten::silu", *stages) == [2, 2, 2, 0, 0]
    assert count(swiglu, *stages) == [0, 0, 0, 2, 2]
    assert count("aten::sub", graph.after["swiglu"], graph.before["shifted"], graph.after["shifted"]) == [2, 2, 0]
    assert all(isinstance(each, torch.fx.GraphModule) and "def forward" in each.code for each in stages)


SHARED = nn.SiLU()


def test_a_site_in_a_global_module_is_placed_in_the_layer_that_calls_it():
    class Layer(nn.Module):
        def forward(self, x):
            return SHARED(x)

    rule = fg.Rule(lambda x: F.silu(x), lambda x: x * x.sigmoid())
    report = check(nn.Sequential(Layer(), Layer()), (torch.randn(4),), rule)
    assert [each.where.module for each in report.sites] == ["0", "1"]


def test_unmet_expectations():
    report = check(gated, (torch.randn(4),), expect=[swiglu, "aten::cos"], forbid="aten::silu")
    assert (report.missing, report.forbidden, report.blame) == ([swiglu], ["aten::silu"], None)
    with pytest.raises(AssertionError, match=r"small::swiglu was expected.*\n.*aten::silu is forbidden") as raised:
        report.assert_ok()
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    counted = check(gated, (torch.randn(4),), GATE, expect={swiglu: 2, "aten::silu": 0})
    assert counted.failures == ["small::swiglu was expected 2 times, but is there once"]


def test_graph_breaks():
    def program(x):
        y = gated(x)
        torch._dynamo.graph_break()
        return gated(y) + 1

    report = check(program, (torch.randn(4),), GATE)
    assert report.ok and report.matches == {"swiglu": 2}
    assert [each.recompile_reason for each in report.graphs] == [None, None]


def test_a_recompile_says_why():
    later = [((torch.randn(4),), {}), ((torch.randn(4).double(),), None)]
    report = check(gated, (torch.randn(4),), GATE, then=later)
    assert report.ok and len(report.graphs) == 2
    assert "dtype" in report.graphs[1].recompile_reason


@pytest.mark.parametrize("dynamic", [None, True])
def test_gradients_and_the_backward_graph(dynamic):
    model, args = build(layers=1)
    report = check(model.requires_grad_(), args, *innocents(), grad=True, dynamic=dynamic)
    assert report.ok and [each.role for each in report.graphs] == ["forward", "backward"]
    assert report.matches == {"swiglu": 1, "shifted": 1}
    assert all(each.grad is None for each in model.parameters())


def test_gradients_are_compared_even_if_no_input_asks_for_one():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.factor = 2 + torch.compiler.is_compiling()
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * context.factor

    def program(x):
        return Doubled.apply(x)

    assert check(program, (torch.randn(4),)).ok
    assert "the gradient of args[0]" in check(program, (torch.randn(4),), grad=True).failures[-1]


def test_no_gradient_to_compare_is_a_failure():
    assert "No gradient was compared" in check(lambda x: x + 1, (torch.arange(4),), grad=True).failures[0]


@dataclass
class Store:
    keys: Tensor
    used: int = 0


def decode(x, store):
    store.keys[store.used] = gated(x)
    store.used += 1
    return store.keys.sum(0)


def test_later_calls_see_earlier_writes_and_all_is_put_back():
    store = Store(torch.zeros(4, 3))
    calls = [((torch.randn(3), store), {}) for _ in range(3)]
    check(decode, calls[0][0], GATE, then=calls[1:]).assert_ok()
    assert store.used == 0 and not store.keys.any()


@pytest.mark.parametrize("passes", [(), (lambda graph: 1 / 0,)], ids=["right", "raising"])
def test_a_check_leaves_the_model_inputs_and_generators_alone(passes):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.log = nn.BatchNorm1d(4), 0, []

        def forward(self, x):
            self.calls += 1
            self.log.append(x.sum())
            return F.dropout(self.norm(x.mul_(2)))

    model, x = Counting(), torch.randn(8, 4)
    before = [each.clone() for each in (x, *model.state_dict().values(), torch.get_rng_state())]
    generators = random.getstate(), np.random.get_state()[1].tolist()
    settings = torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy()
    assert check(model, (x,), *passes).ok == (not passes)
    assert all(map(torch.equal, before, (x, *model.state_dict().values(), torch.get_rng_state())))
    assert (model.calls, model.log, x._version) == (0, [], 0)
    assert generators == (random.getstate(), np.random.get_state()[1].tolist())
    assert settings == (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy())


def test_the_users_compiled_functions_are_left_alone():
    seen = []

    def counting(module, inputs):
        seen.append([type(each) for each in inputs])
        return module.forward

    own = torch.compile(gated, backend=counting)
    own(torch.randn(4))
    for size in range(2, 12):
        check(gated, (torch.randn(size),), GATE).assert_ok()
    assert check(own, (torch.randn(4),), GATE).matches == {"swiglu": 1}
    own(torch.randn(4))
    own(torch.randn(4).double())
    was_crowded_out = "isolate_recompiles" not in inspect.signature(torch.compile).parameters
    assert seen == [[Tensor]] * (2 + was_crowded_out)


def test_a_check_that_saw_nothing_fails():
    x = torch.randn(4)
    reports = [check(lambda x: x, (x,)), check(torch.compiler.disable(gated), (x,))]
    with torch.compiler.set_stance("force_eager"):
        reports.append(check(gated, (x,)))
    with torch._dynamo.config.patch(disable=True):
        reports.append(check(gated, (x,)))
    assert all("Nothing was compiled" in each.failures[0] for each in reports)


def test_the_recompile_limit_fails_the_check():
    with torch._dynamo.config.patch(recompile_limit=2):
        later = [((torch.randn(size),), {}) for size in (5, 6)]
        report = check(gated, (torch.randn(4),), then=later, dynamic=False)
    assert report.failures == ["Nothing was compiled for the call then[1]: Dynamo reached its recompile limit"]


def test_no_cache_hides_a_changed_pass():
    factor = [1]

    def scale(graph):
        fg.graph.find(graph, "aten::mul").update_arg(1, 2 * factor[0])

    backend = fg.Backend([scale], compiler="eager")
    assert fg.check(lambda x: x * 2, (torch.randn(4),), backend=backend).ok
    factor[0] = 3
    assert fg.check(lambda x: x * 2, (torch.randn(4),), backend=backend).blame.name == "scale"


def test_dropout_is_no_fault_and_hides_none():
    def program(x, weight):
        return F.dropout(rms_norm(F.dropout(x, 0.3), weight, 1e-5)) + torch.rand_like(x)

    args = torch.randn(16, 32), torch.randn(32)
    fg.check(program, args).assert_ok()
    wrong = fg.Rule(fg.patterns.rms_norm, lambda x, weight, eps: 1.01 * rms_norm(x, weight, eps), name="wrong")
    assert check(program, args, wrong).blame.name == "wrong"


def test_noise_in_a_program_does_not_widen_the_tolerance():
    def off_by_a_little(graph):
        fg.graph.find(graph, "aten::mul").update_arg(1, 2.02)

    report = check(lambda x: x * 2 + torch.rand_like(x) / 10, (torch.randn(16, 16),), off_by_a_little)
    assert report.blame.name == "off_by_a_little"


def test_a_replacement_may_draw_its_random_numbers_otherwise():
    def rule(scale):
        def replacement(x):
            return x.tanh() * (torch.rand_like(x) > 0.5) * scale

        return fg.Rule(lambda x: F.dropout(x.tanh()), replacement, name="drop")

    def program(x):
        return F.dropout(x.tanh()) + 1

    right, wrong = (check(program, (torch.randn(64, 64),), rule(scale)) for scale in (2, 1))
    assert right.ok and right.matches == {"drop": 1}
    assert wrong.blame.name == "drop"


def test_explicit_tolerances_win():
    args = torch.randn(4, 8), torch.randn(8)

    def verdict(factor, **tolerances):
        rule = fg.Rule(fg.patterns.rms_norm, lambda x, weight, eps: factor * rms_norm(x, weight, eps))
        return check(lambda x, weight: rms_norm(x, weight, 1e-5), args, rule, **tolerances).ok

    assert not verdict(1.01) and verdict(1.01, rtol=0.02) and verdict(1.01, atol=0.2)
    assert verdict(1 + 3e-7) and not verdict(1 + 3e-7, rtol=0, atol=0)


def test_a_sum_that_cancels_is_judged_by_eagers_own_error():
    rule = fg.Rule(lambda x: x.sum(-1), lambda x: x.flip(-1).cumsum(-1)[..., -1], example=(torch.ones(2, 4),))
    half = torch.randn(64, 256) * 1000
    report = check(lambda x: x.sum(-1), (torch.cat([half, torch.randn(64, 7), -half], -1),), rule)
    assert report.ok and report.error.error > 1e-4


@pytest.mark.parametrize("grad", [False, True])
def test_convolutions_and_gradients_have_a_float64_run_too(grad):
    class Cancelling(nn.Conv1d):
        def forward(self, x):
            y = super().forward(x)
            return (y - y.mean(-1, keepdim=True)).sum(-1)

    def reverses_the_sum(graph):
        node = fg.graph.find(graph, "aten::sum")
        with graph.inserting_before(node):
            node.update_arg(0, graph.call_function(torch.ops.aten.flip.default, (node.args[0], [-1])))

    model = Cancelling(4, 16, 1)
    parameters = list(model.parameters())
    report = check(model, (torch.randn(8, 4, 101),), reverses_the_sum, grad=grad)
    assert report.ok and report.error.error > 0
    assert all(
        each is own and own.dtype == torch.float32 for each, own in zip(parameters, model.parameters(), strict=True)
    )


def test_sizes_and_empty_tensors_among_the_values():
    @fg.op("small::padded")
    def padded(rows: int, extra: Tensor, x: Tensor) -> Tensor:
        return torch.cat([x, extra]) * rows

    def program(x, extra):
        return x.shape[0], gated(padded(x.shape[0], extra, x))

    def wrong(graph):
        fg.graph.find(graph, "aten::cos").target = torch.ops.aten.sin.default

    args = torch.randn(4), torch.ones(0)
    check(program, args, GATE, dynamic=True).assert_ok()
    assert check(program, args, GATE, wrong, dynamic=True).blame.name == "wrong"


def test_nan_in_both_is_no_fault():
    assert check(lambda x: gated(x.log()), (torch.tensor([-1.0, 0.0, 1.0, torch.inf]),), GATE).ok


@pytest.mark.parametrize(
    ("options", "error", "saying"),
    [
        ({"args": torch.ones(2)}, TypeError, r"such as \(x,\)"),
        ({"backend": "inductor"}, TypeError, "fg.Backend"),
        ({"then": [(torch.ones(2),)]}, TypeError, "pair"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"expect": ["aten::sillu"]}, ValueError, "silu"),
        ({"args": ()}, TypeError, "missing 1 required"),
    ],
)
def test_bad_arguments(options, error, saying):
    with pytest.raises(error, match=saying):
        fg.check(gated, **{"args": (torch.ones(2),)} | options)


@dataclass(slots=True)
class Slotted:
    total: Tensor
    calls: int = 0


elsewhere = types.ModuleType("elsewhere")


def on_a_tensor(total, calls):
    holder = torch.zeros(1)
    holder.total, holder.calls = total, calls
    return holder


@pytest.mark.parametrize("kind", [Slotted, argparse.Namespace, on_a_tensor])
def test_state_in_any_kind_of_object_is_put_back(kind):
    def program(x, state):
        state.calls += 1
        return state.total.add_(x) * state.calls

    state = kind(total=torch.zeros(3), calls=0)
    fg.check(program, (torch.ones(3), state), backend=fg.Backend(compiler="eager")).assert_ok()
    assert (state.calls, state.total.tolist()) == (0, [0, 0, 0])


def test_state_in_a_user_dict_and_in_another_module_is_put_back():
    table, elsewhere.total = collections.UserDict(total=torch.zeros(3)), torch.zeros(3)

    def program(x):
        return table["total"].add_(x) + elsewhere.total.add_(x)

    fg.check(program, (torch.ones(3),), backend=fg.Backend(compiler="eager")).assert_ok()
    assert not table["total"].any() and not elsewhere.total.any()


def test_state_that_cannot_be_put_back_blames_no_stage():
    steps = iter(range(100))
    report = fg.check(lambda x: x.sin() + next(steps), (torch.ones(3),), backend=fg.Backend(compiler="eager"))
    assert not report.ok and report.blame is None
    assert "Two eager runs differ" in report.failures[0]


def test_numpys_random_numbers_are_no_fault():
    report = fg.check(
        lambda x: x * torch.from_numpy(np.random.rand(64)), (torch.randn(3, 64),), backend=fg.Backend(compiler="eager")
    )
    report.assert_ok()


def test_a_rule_is_no_op_to_expect():
    with pytest.raises(TypeError, match="a rule's sites"):
        fg.check(gated, (torch.ones(3),), expect=[GATE])


def test_rounding_that_flips_a_choice_is_no_fault():
    """The two sums differ in the last place only, and that decides which of two far rows is taken."""

    def program(a, b, c, table):
        return table[(a + b + c > a).long()]

    regroup = fg.Rule(lambda a, b, c: a + b + c, lambda a, b, c: (a.double() + b + c).float(), name="regroup")
    args = torch.tensor([1.0] * 8), torch.full((8,), 2.0**-24), torch.full((8,), 2.0**-24), torch.eye(2)
    report = fg.check(program, args, backend=fg.Backend([regroup], compiler="eager"))
    report.assert_ok()
    assert "regroup rounds otherwise" in report.notes[0]


def test_experts_in_half_precision_raise_no_false_alarm():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=128,
        num_hidden_layers=2,
        num_local_experts=4,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().bfloat16()
    ids = torch.randint(3, 128, (2, 16))
    with torch.no_grad():
        fg.check(model, (ids,), {"labels": ids}, backend=fg.Backend(compiler="eager")).assert_ok()
