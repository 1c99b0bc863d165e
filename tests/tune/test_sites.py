"""Choosing among the candidates of a `Fastest`. The test says how long each takes, so none depends on the machine."""

import copy
from collections import Counter

import pytest
import tiny
import torch
import torch.nn.functional as F
from processes import cold_then_warm
from torch import nn
from watching import Watch

import fxgraft as fg
from fxgraft.tune import autotuner

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


class Seconds(dict):
    """The time of each candidate. Torch's own takes 1, and those that are not named 2."""

    measured = 0


@pytest.fixture
def seconds(monkeypatch, tmp_path):
    given, measure = Seconds(aten=1), autotuner._measure

    def with_given_times(site, trials, costly):
        given.measured += 1

        def timed(name):
            return lambda: None if trials[name]() is None else given.get(name, 2)

        return measure(site, {name: timed(name) for name in trials}, costly)

    monkeypatch.setenv("FXGRAFT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotuner, "_measured", {})
    monkeypatch.setattr(autotuner, "_ROUNDS", range(1, 1))
    monkeypatch.setattr(autotuner, "_measure", with_given_times)
    return given


class Choices(Watch):
    def __init__(self):
        super().__init__()
        self.chosen, self.ops = set(), Counter()

    def tuned(self, choice):
        self.chosen.add(choice.kernel)

    def compiling(self, piece):
        self.ops.update(fg.graph.op_name(node).partition("::")[2] for node in piece.graph.graph.nodes)


def compiled(model, dynamic=False, **options):
    watch = Choices()
    backend = fg.Backend(**{"compiler": "eager", "cache": False, **options}).replace(observer=watch)
    return torch.compile(model, backend=backend, dynamic=dynamic), watch


def layers():
    return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128, bias=False), nn.Tanh())


LINEAR = {
    "few_rows": "few_rows",
    "onednn": "few_rows",
    "few_rows_or_onednn": "few_rows",
    "packed": "packed_linear",
    "onednn_packed": "onednn_packed_linear",
}


@pytest.mark.parametrize(("name", "op"), LINEAR.items())
def test_each_linear_kernel_is_right_at_any_size_and_after_a_write(seconds, name, op):
    seconds[name] = 0.5
    model = layers()
    fast, watch = compiled(model, dynamic=True)
    for rows in (5, 2, 150):
        x = torch.randn(rows, 3, 128)
        torch.testing.assert_close(fast(x), model(x))
        model[0].weight.data.mul_(-1.5)
    assert (watch.chosen, watch.ops[op], watch.graphs) == ({name}, 2, 1)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 129 + at, bias=at != 1) for at in range(7))

    def forward(self, x, written):
        first, second, third, fourth, fifth = (layer(x) for layer in self.layers[:5])
        before, after = self.layers[5](written), self.layers[6](written.mul_(2))
        return (
            first.sin(),
            torch.view_as_complex(second.unflatten(2, (-1, 2))),
            third.clone(),
            fourth,
            fifth,
            before,
            after,
        )


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_packed_layers_on_one_value_run_in_one_call(seconds, compiler):
    seconds.update(packed=0.1)
    model = Projections()
    fast, watch = compiled(model, dynamic=True, compiler=compiler)
    for batch, rows in [(2, 5), (3, 40)]:
        x = torch.randn(batch, rows, 128)
        torch.testing.assert_close(results := fast(x, x.clone()), model(x, x.clone()), atol=1e-4, rtol=1e-4)
        assert not any(result.storage_offset() for result in results)
        model.layers[1].weight.data.mul_(-1.5)
    assert [watch.ops[name] for name in ("three_linears", "two_linears", "packed_linear")] == [1, 1, 2]


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"onednn": 0.95}, "aten"),
        ({"onednn": 0.5, "packed": 0.47}, "onednn"),
        ({"onednn": 0.5, "packed": 0.4}, "packed"),
    ],
)
def test_only_a_clear_winner_takes_a_place_or_memory(seconds, times, winner):
    seconds.update(times)
    fast, watch = compiled(layers())
    fast(torch.randn(4, 128))
    assert watch.chosen == {winner}


@pytest.mark.parametrize(("budget", "packed"), [(False, 0), (100_000, 1), (True, 2)])
def test_copies_stay_within_the_budget(seconds, budget, packed):
    seconds.update(packed=0.1, onednn=0.5)
    model, x = layers(), torch.randn(4, 128)
    fast, watch = compiled(model, prepare=budget)
    torch.testing.assert_close(fast(x), model(x))
    assert (watch.ops["packed_linear"], watch.ops["few_rows"]) == (packed, 2 - packed)


def test_the_graphs_around_a_break_share_the_budget(seconds):
    def broken(x):
        x = model[0](x)
        torch._dynamo.graph_break()
        return model[1](x)

    seconds.update(packed=0.1, onednn=0.5)
    model = layers()
    fast, watch = compiled(broken, prepare=100_000)
    fast(torch.randn(4, 128))
    assert (watch.ops["packed_linear"], watch.ops["few_rows"]) == (1, 1)


@pytest.mark.parametrize(("kind", "packed"), [("linear", 2), ("conv", 1)])
def test_with_the_budget_spent_another_size_takes_only_the_copies_that_exist(seconds, kind, packed):
    seconds.update(onednn_packed=0.1)
    model = nn.Linear(128, 128) if kind == "linear" else nn.Conv2d(128, 128, 1)
    fast, watch = compiled(model, prepare=100_000)
    for batch in (1, 2):
        fast(torch.randn(batch, 128, 1, 128))
    assert watch.ops["onednn_packed_linear"] + watch.ops["packed_conv"] == packed


def test_a_weight_that_numpy_can_write_is_not_copied(seconds):
    seconds.update(packed=0.1)
    model, x = layers(), torch.randn(4, 128)
    view = model[0].weight.detach().numpy()
    fast, watch = compiled(model)
    fast(x)
    view *= 2
    torch.testing.assert_close(fast(x), model(x))
    assert watch.ops["packed_linear"] == 1


def test_rules_see_linear_layers_before_they_are_tuned(seconds):
    seconds.update(onednn=0.1)
    rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: F.linear(x, weight) + (0 if bias is None else bias))
    fast, watch = compiled(layers(), passes=[rule])
    fast(torch.randn(4, 128))
    assert (watch.sites, watch.chosen) == ({"linear": 2}, {"onednn"})


def test_a_choice_is_stored(seconds, tmp_path):
    seconds.update(onednn=0.1)
    for _ in range(2):
        autotuner._measured.clear()
        fast, watch = compiled(layers(), cache=tmp_path)
        fast(torch.randn(4, 128))
        assert (watch.chosen, seconds.measured) == ({"onednn"}, 1)


def test_nothing_is_timed_for_deterministic_algorithms(seconds):
    torch.use_deterministic_algorithms(True)
    try:
        compiled(layers())[0](torch.randn(4, 128))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not seconds.measured


def test_a_users_candidates_must_be_right_and_may_decline(seconds):
    def declines(x):
        raise NotImplementedError

    seconds.update(wrong=0.1, declines=0.1, right=0.5)
    candidates = {"wrong": lambda x: x * 0.76, "declines": declines, "right": lambda x: 2 * (2 * x).sigmoid() - 1}
    model, x = layers(), torch.randn(4, 128)
    fast, watch = compiled(model, tune=[fg.Fastest(lambda x: x.tanh(), candidates)])
    torch.testing.assert_close(fast(x), model(x))
    assert (watch.ops["sigmoid"], watch.ops["tanh"]) == (1, 0)


@pytest.mark.parametrize("options", [{"prepare": -1}, {"prepare": "all"}, {"tune": [torch.sin]}])
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        fg.Backend(**options)


@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "added", "row"])
def test_our_attention_at_any_length(seconds, kind):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=kind == "causal", enable_gqa=True)

    seconds.update(panels=0.5)
    fast, watch = compiled(attend, dynamic=None)
    for queries, keys in (5, 7), (20, 33), (1, 9):
        masks = {"boolean": torch.rand(queries, keys) < 0.5, "added": torch.randn(2, 1, queries, keys)}
        mask = (masks | {"row": torch.randn(queries, 1)}).get(kind)
        args = torch.randn(2, 6, queries, 16), torch.randn(2, 3, 16, keys).mT, torch.randn(2, 3, keys, 16), mask
        torch.testing.assert_close(fast(*args), attend(*args))
    assert watch.ops["attention"] == watch.graphs


def test_attention_whose_queries_are_broadcast_over_heads_stays_torchs(seconds):
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key)

    seconds.update(panels=0.5)
    args = torch.randn(2, 1, 5, 16), torch.randn(2, 4, 7, 16)
    torch.testing.assert_close(compiled(attend)[0](*args), attend(*args))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
        self.second, self.last = nn.Conv2d(32, 32, 3, padding=2, dilation=2, groups=2), nn.Conv2d(32, 32, 3, 2)
        self.third = nn.Conv2d(32, 32, (1, 3), padding=(0, 1))
        self.first[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        inner = self.first(x)
        mixed = x + (self.third(self.second(inner)) + inner).relu()
        return self.last(F.max_pool2d(mixed, 2)).view(len(x), -1), mixed


def test_packed_convolutions_keep_strides_nan_and_live_statistics(seconds):
    seconds.update(onednn_packed=0.5, packed=0.4)
    model, watch = Residual().eval(), Choices()
    fast = fg.compile(model, fg.Backend().replace(observer=watch))
    for batch, side in (1, 24), (1, 24), (3, 30):
        x = torch.randn(batch, 32, side, side)
        x[0, 0, 0, 0] = torch.nan
        torch.testing.assert_close(fast(x), model(x), equal_nan=True, check_stride=True)
        model.first.train()(torch.randn(2, 32, 4, 4) + 3)
        model.eval()
    assert [watch.ops[name] / watch.graphs for name in ("packed_conv", "conv", "relu")] == [1, 3, 0]


def test_the_default_route_with_packed_weights_that_change(seconds):
    seconds.update(packed=0.5, panels=0.5)
    model = tiny.Transformer(width=128, fused=True).eval()
    fast, other = fg.compile(model), copy.deepcopy(model).bfloat16().float()
    changes = [lambda: model.layers[1].out.weight.data.neg_(), lambda: model.load_state_dict(other.state_dict())]
    for length in (7, 12):
        for change in (*changes, model.eval):
            ids = tiny.ids(length)
            torch.testing.assert_close(fast(*ids), model(*ids), atol=1e-4, rtol=1e-4)
            change()
    assert len(fg.starts(fast)) == 2


SCRIPT = """
import sys, torch, fxgraft as fg
from fxgraft.tune import autotuner
autotuner._measure = lambda site, trials, costly: autotuner.Choice(site, list(trials)[-1], {})
torch.set_grad_enabled(False)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(16, 16, 3), torch.nn.BatchNorm2d(16)
        self.linear = torch.nn.Linear(256, 64)
    def forward(self, x):
        x = self.linear(self.norm(self.conv(x)).flatten(2))[:, None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
model, x = Model().eval(), torch.randn(2, 16, 18, 18)
fast = fg.compile(model)
torch.testing.assert_close(fast(x), model(x))
with torch.profiler.profile() as profile:
    fast(x)
print(fg.starts(fast)[0].warm, *sorted({event.name for event in profile.events() if "fxgraft" in event.name}))
"""


def test_a_second_process_runs_the_chosen_kernels_on_its_own_weights(tmp_path):
    kernels = "fxgraft::onednn_packed_linear fxgraft::packed_conv fxgraft_float32::attention"
    assert cold_then_warm(tmp_path, SCRIPT) == [f"{warm} {kernels}" for warm in (False, True)]
