"""Where a rule must not fire, what it says then, and what it must leave as it was."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from watching import agrees, barrier, tensors

import fxgraft as fg

SQUARES = tensors((6, 6), (6, 6))


def rule(pattern, replacement=None, **options):
    return fg.Rule(pattern, replacement or pattern, name="rule", **options)


def gate(a, b):
    return a.sigmoid() * b


@pytest.mark.parametrize(
    ("pattern", "program", "reason"),
    [
        (
            lambda a: a.mean(-1).exp(),
            lambda x, y: x.mean(0).exp(),
            "mean is over dimension 0, the pattern's is over the last",
        ),
        (lambda a: a.mean(-1).exp(), lambda x, y: x.sum(-1).exp(), "aten::sum where the pattern has aten::mean"),
        (lambda a: (a + 1).exp(), lambda x, y: (x + 1.001).exp(), "constant 1.001, the pattern's has 1"),
        (lambda a: (a * 0.0).exp(), lambda x, y: (x * -0.0).exp(), "constant -0.0"),
        (lambda a, b: (a + b).exp(), lambda x, y: x.add(y, alpha=2).exp(), "alpha=2"),
        (lambda a, b: a.exp().add(b, alpha=2), lambda x, y: y.sin().add(x.exp(), alpha=2), "aten::sin"),
        (lambda a: a.exp() - a, lambda x, y: x.exp() - y, "two different values"),
        (lambda a: a.exp() - a, lambda x, y: x.exp() - x.t(), "other elements"),
        (
            lambda a: a - a.mean(-1, keepdim=True),
            lambda x, y: x - x.mean(-1),
            "view float32[6], the pattern's reads float32[6, 1]",
        ),
        (gate, lambda x, y: x.sigmoid().t() * y, "other elements"),
        (gate, lambda x, y: x.sigmoid()[0] * y, "reads a view"),
        (gate, lambda x, y: x.sigmoid().bfloat16().float() * y, "cast to bfloat16"),
        (gate, lambda x, y: x.sigmoid().int() * y, "cast to int32"),
        (gate, lambda x, y: (lambda s: (s * y, s))(x.sigmoid()), "also returned"),
        (gate, lambda x, y: (lambda s: s * y + s)(x.sigmoid()), "also used by aten::add"),
        (gate, lambda x, y: (lambda s: s * s)(x.sigmoid()), "also used"),
        (lambda a: F.gelu(a).exp(), lambda x, y: F.gelu(x, approximate="tanh").exp(), "approximate=tanh"),
        (
            lambda a: a * torch.tensor([1.0, 2.0]).sum(),
            lambda x, y: x * torch.tensor([1.0, 3.0]).sum(),
            "constant tensor",
        ),
        (lambda a, b: (a.exp(), a.exp() - b), lambda x, y: (lambda e: e - e.sin())(x.exp()), "cycle"),
    ],
)
def test_a_near_miss_says_why(pattern, program, reason):
    watch = agrees(program, SQUARES, passes=[rule(pattern)])
    assert watch.count == 0
    assert reason in watch.reasons


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        (lambda a, b: gate(a, b).double(), "gives float64[6, 6], the site has float32[6, 6]"),
        (lambda a, b: gate(a, b).flatten(), "gives float32[36]"),
        (lambda a, b: gate(a, b).to("meta"), "on meta"),
        (lambda a, b: gate(a, b).view(8, 8), "does not run on (float32[6, 6], float32[6, 6])"),
    ],
)
def test_a_replacement_that_does_not_fit(replacement, reason):
    watch = agrees(gate, SQUARES, passes=[rule(gate, replacement)])
    assert watch.count == 0
    assert reason in watch.reasons


def test_a_refusal_names_the_module_and_the_line():
    class Gate(torch.nn.Module):
        def forward(self, x):
            return x.sigmoid() * x  # The line.

    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(6, 6), Gate()) for _ in range(3))).bfloat16()
    picky = rule(gate, when=lambda a, b: a.dtype == torch.float32)
    with torch.no_grad():
        watch = agrees(model, (SQUARES[0].bfloat16(),), passes=[picky])
    assert [each.where.module for each in watch.refusals] == ["0.1", "1.1", "2.1"]
    for each in watch.refusals:
        assert (each.rule, each.where.file) == ("rule", __file__)
        assert "# The line." in each.where.code
        assert "`when` said no for (bfloat16[6, 6]" in each.reason


@pytest.mark.parametrize(
    "options",
    [{"when": lambda a, b: a.shape[0] < 4}, {"replacement": lambda a, b: gate(a, b) * (1 if a.shape[0] < 4 else 2)}],
)
def test_a_rule_may_not_fix_a_dynamic_size(options):
    calls = [tensors((rows, 6), (rows, 6)) for rows in (3, 9)]
    watch = agrees(gate, *calls, passes=[rule(gate, **options)], dynamic=True)
    assert (watch.graphs, watch.count) == (1, 0)
    assert "dynamic size" in watch.reasons


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_strides_and_aliasing_are_restored(compiler):
    turned = fg.Rule(gate, lambda a, b: barrier(gate(a, b).t()).t(), name="turned")
    undo = fg.Rule(lambda a: a.neg().neg(), lambda a: a, name="undo")

    def program(x, y):
        return gate(x, y).view(-1), gate(x.t(), y.t()).t().view(-1), x.neg().neg(), y.neg().neg()[0]

    assert agrees(program, SQUARES, passes=[turned, undo], compiler=compiler).count == 4


def test_a_write_in_between_in_a_graph_that_is_not_functional():
    def program(x, y):
        s = x.sigmoid()
        x.add_(1)
        return s * y

    assert rule(gate)(make_fx(program, tracing_mode="fake")(*SQUARES)) == 0


def test_random_draws_are_not_merged():
    twice = rule(lambda a: (lambda noise: a * noise + noise)(torch.rand_like(a)))
    watch = agrees(lambda x: x * torch.rand_like(x) + torch.rand_like(x), SQUARES[:1], passes=[twice])
    assert watch.count == 0
    assert "random" in watch.reasons


def test_split_at_cuts_a_pattern():
    watch = agrees(gate, SQUARES, passes=[rule(gate)], split_at=["aten::sigmoid"])
    assert watch.count == 0
    assert "split_at" in watch.reasons


def test_an_absent_default_rule_is_no_near_miss():
    assert not agrees(lambda x, y: (x * y).tanh().softmax(-1).sum(), SQUARES, passes=fg.default_rules()).refusals


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rule(gate, lambda a: a), r"parameters differ.*\(a, b\).*\(a\)"),
        (lambda: rule(gate, lambda b, a: a), "parameters differ"),
        (lambda: rule(gate, when=lambda a: True), "`when` takes"),
        (lambda: rule(lambda a, b: a.exp()), "does not use its parameter 'b'"),
        (lambda: rule(lambda a, c: a.exp(), example=(X, 0.5)), "does not use its parameter 'c'"),
        (lambda: rule(lambda a: a), "is empty"),
        (lambda: rule(lambda a: a.t().contiguous()), "is empty"),
        (lambda: rule(lambda a, b: a @ b, example=(X, X)), "does not run on its example"),
        (lambda: rule(gate, example=(X,)), "example has 1 arguments"),
        (lambda: rule(gate, example=X), "must be a tuple"),
        (lambda: rule(gate, lambda a, b: a.no_such_method(b)), "replacement .* does not run"),
        (lambda: rule(gate, lambda a, b: (a, b)), "returns 1 values and the replacement 2"),
        (lambda: rule(lambda a, b: (a.exp(), b.exp())), "share no value"),
        (lambda: rule(lambda *args: args[0].exp()), "name each of its parameters"),
        (lambda: rule(gate, "gate"), "must be a function"),
        (lambda: fg.Backend(rule(gate)), "in a list"),
        (lambda: fg.Backend([fg.patterns.rms_norm]), "not a pass"),
    ],
)
def test_a_malformed_rule_is_refused_when_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
