import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxgraft as fg
from fxgraft.rewrite.selection import names


class Mlp(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.up, self.breaks = nn.Linear(4, 4), breaks

    def forward(self, x):
        x = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return F.linear(x, self.up.weight.flip(0))


class Model(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(collections.OrderedDict(mlp=Mlp(breaks))) for _ in range(3))
        self.heads = nn.ModuleDict({"lm_head": nn.Linear(4, 4)})
        self.requires_grad_(False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return sum(head(x) for head in self.heads.children())


seen = []


@fg.op("selection::linear")
def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, weight, bias)


@linear.kernel("cpu")
def _counted(x, weight, bias):
    seen.append(weight)
    return F.linear(x, weight, bias)


def backend(compiler="eager", **globs):
    return fg.Backend([fg.Rule(fg.patterns.linear, linear, **globs)], compiler=compiler, tune=False)


def kernel_calls(compiled, rows=2):
    seen.clear()
    compiled(torch.randn(rows, 4))
    return len(seen)


@pytest.mark.parametrize(
    ("glob", "named", "others"),
    [
        ("lm_head", ["lm_head", "base.lm_head", "lm_head.dense"], ["lm_head_2", "my_lm_head", ""]),
        ("*.mlp.*", ["layers.0.mlp.up", "layers.0.mlp", "mlp.up"], ["layers.0", "layers.0.mlp_norm"]),
        ("layers.1", ["model.layers.1.mlp"], ["layers.10.mlp"]),
        ("0", ["0", "0.1"], ["1.0", "layers.0"]),
    ],
)
def test_globs(glob, named, others):
    assert [path for path in named + others if names(glob, path)] == named


WAYS = {
    "fg.compile": fg.compile,
    "a closure": lambda model, backend: fg.compile(lambda x: model(x), backend),
    "torch.compile": lambda model, backend: torch.compile(model, backend=backend),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_chooses_the_same(way):
    assert kernel_calls(WAYS[way](Model(), backend(skip=["layers.1", "lm_head"]))) == 4


@pytest.mark.parametrize("way", ["fg.compile", "torch.compile"])
def test_layers_that_share_code_after_a_graph_break_are_told_apart(way):
    model = Model(breaks=True)
    compiled = WAYS[way](model, backend(only=["*.mlp.*"], skip=["layers.1"]))
    assert [kernel_calls(compiled) for _ in range(2)] == [4, 4]
    assert not any(weight is model.layers[1].mlp.up.weight for weight in seen)


class TwoParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Mlp(breaks=False), Mlp(breaks=False)
        self.requires_grad_(False)

    def generate(self, x):
        return self.decoder(self.encoder(x))


def test_parts_that_a_method_calls_keep_their_paths_and_count_as_one_call():
    model = TwoParts()
    for globs in ({"only": ["decoder.up"]}, {"only": ["up"], "skip": ["encoder"]}):
        assert kernel_calls(fg.compile(model, backend(required=True, **globs)).generate) == 1
        assert seen[0] is model.decoder.up.weight
    with pytest.raises(fg.RequiredRuleError, match="no site"):
        kernel_calls(fg.compile(model, backend(required=True, only=["head"])).generate)
    compiled = fg.compile(model, backend(required=True))
    with torch.compiler.set_stance("force_eager"), pytest.raises(fg.RequiredRuleError, match="runs eagerly"):
        kernel_calls(compiled.generate)


def test_a_check_shows_refusals_and_idle_globs():
    report = fg.check(Model(), (torch.randn(2, 4),), backend=backend(only=["*.mlp.*"], skip=["layers.2", "lmhead"]))
    assert report.ok and report.matches == {"linear": 4}
    refused = {refusal.where.module: refusal.reason for refusal in report.refusals}
    assert "skip='layers.2'" in refused["layers.2.mlp.up"] and "only=" in refused["heads.lm_head"]
    assert len(report.notes) == 1 and "'lmhead'" in report.notes[0]


def test_a_stored_capture_serves_only_the_same_globs_and_names():
    def start(name, skip):
        model = nn.Sequential(collections.OrderedDict({"body": nn.Linear(4, 4), name: nn.Linear(4, 4)}))
        compiled = fg.compile(model.requires_grad_(False), fg.Backend([fg.Rule(*RULE, skip=skip)], compiler="eager"))
        x = torch.zeros(2, 4)
        return round((compiled(x) - model(x)).mean().item()), fg.starts(compiled)[0].warm

    starts = [start("head", ["body"]), start("head", ["body"]), start("head", ["body", "head"])]
    assert [*starts, start("tail", ["body", "head"])] == [(1, False), (1, True), (0, False), (1, False)]


RULE = fg.patterns.linear, lambda x, weight, bias: F.linear(x, weight, bias) + 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="globs"):
        fg.Rule(*RULE, skip=[nn.Linear])
    with pytest.raises(ValueError, match="among a Backend's"):
        fg.Backend(post_grad_passes=[fg.Rule(*RULE, skip=["head"])])


def test_of_module_finds_what_a_module_computes():
    block = nn.Sequential(collections.OrderedDict(fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), act=nn.ReLU())).eval()
    pattern = fg.Pattern.of_module(block, (torch.randn(2, 4),))
    assert pattern.parameters == (
        *("input", "fc_weight", "fc_bias", "norm_weight", "norm_bias"),
        *("norm_running_mean", "norm_running_var"),
    )
    layers = [nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 5), nn.BatchNorm1d(5, eps=0.1), nn.ReLU()]
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    for is_warm in (False, True):
        chosen = fg.Backend([fg.Rule(pattern, lambda *args: pattern(*args))], compiler="eager")
        compiled = fg.compile(model, chosen)
        compiled(torch.randn(7, 3))
        assert fg.starts(compiled)[0].warm == is_warm, fg.starts(compiled)
    report = fg.check(model, (torch.randn(7, 3),), backend=chosen)
    assert report.ok and report.matches == {"Sequential": 1} and "eps" in report.refusals[0].reason
