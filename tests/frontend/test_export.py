"""`fg.export`."""

import collections
import copy
import io
import unittest

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fxgraft as fg

ROWS = torch.export.Dim("rows", max=64)


@fg.prepare
def halves(weight):
    return weight.t() / 2, weight.t() / 2


HALVED = fg.Rule(fg.patterns.linear, lambda x, weight, bias: x @ sum(halves(weight)) + bias, name="halved")


@fg.op("exported::scale_", mutates="x")
def scale_(x: torch.Tensor) -> None:
    x.mul_(2)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


def calls(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def test_default_rules_bring_only_torchs_ops_and_serve_other_sizes():
    model = tiny.Transformer(2)
    program = reloaded(fg.export(model, tiny.ids(), dynamic_shapes=({1: ROWS},)))
    assert calls(program).count("aten.rms_norm.default") == 5
    assert not [name for name in calls(program) if "fxgraft" in name]
    assert program.state_dict.keys() == model.state_dict().keys()
    for args in tiny.ids(), tiny.ids(11):
        torch.testing.assert_close(program.module()(*args), model(*args))


def test_prepared_values_stand_for_their_weights_and_the_model_stays_as_it_was():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
    model[3].weight = model[2].weight
    before = copy.deepcopy(model.state_dict())
    program = reloaded(fg.export(model, (x,), backend=fg.Backend([HALVED])))
    assert [name.partition(".")[2] for name in sorted(program.state_dict) if "bias" not in name] == [
        "weight_prepared_0",
        "weight_prepared_1",
    ] * 2
    assert "aten.div.Tensor" not in calls(program)
    torch.testing.assert_close(program.module()(x), model(x))
    torch.testing.assert_close(model.state_dict(), before)


def test_a_weight_that_is_also_read_itself_stays():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight, ids = model[0].weight, torch.arange(3)
    program = fg.export(model, (ids,), backend=fg.Backend([HALVED]))
    torch.testing.assert_close(reloaded(program).module()(ids), model(ids))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(3, 2), persistent=False)
        self.table = torch.arange(2.0)

    def forward(self, pair, flag=False, *, total, name=None):
        self.seen[1] += pair["x"].sum(0)
        scale_(total[1:])
        y = torch.cond(total.sum() > 0, torch.sin, torch.cos, (pair["x"] + self.table + torch.tensor([1.0, 2]),))
        with torch.autocast("cpu"), torch.enable_grad():
            product = y @ y.t()
        return {"views": (y[0], y[1], total[:1]), "found": y[y > 0] * 2, "more": [flag, None, product, self.seen + 1]}


def test_the_calling_convention_and_writes_are_the_models():
    model, pair = Stateful(), {"x": torch.randn(3, 2)}
    exported = reloaded(fg.export(model, (pair, True), {"total": torch.ones(3), "name": "a"})).module()
    assert not model.seen.any()
    totals = torch.ones(3), torch.ones(3)
    for _ in range(2):
        results = [
            side(pair, True, total=total, name="a") for side, total in zip((exported, model), totals, strict=True)
        ]
        assert results[0]["more"][:2] == [True, None]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*totals)


def test_a_function_a_method_and_a_compiled_model():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    program = fg.export(lambda x, by: x * by, (x,), {"by": x[0]}, dynamic_shapes={"x": {0: ROWS}, "by": None})
    torch.testing.assert_close(program.module()(x[:2], by=x[0]), x[:2] * x[0])
    assert len(fg.export(model.forward, (x,)).state_dict) == 2
    with torch.inference_mode():
        assert "weight_prepared_1" in fg.export(fg.compile(model, fg.Backend([HALVED])), (x,)).state_dict


def test_weights_of_a_tensor_subclass():
    class Paired(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(TwoTensor(torch.randn(4), torch.randn(4)))

        def forward(self, x):
            return (x * self.weight).b

    model, x = Paired(), torch.randn(4)
    torch.testing.assert_close(fg.export(model, (x,)).module()(x), model(x))


def test_rules_that_choose_their_sites_or_are_required():
    model, x = nn.Sequential(collections.OrderedDict(body=nn.Linear(4, 4), head=nn.Linear(4, 4))), torch.randn(3, 4)
    program = fg.export(model, (x,), backend=fg.Backend(fg.int8_rules(skip=["head"])))
    assert {name for name in program.state_dict if name.endswith("weight")} == {"head.weight"}
    torch.testing.assert_close(reloaded(program).module()(x), model(x), atol=0.03, rtol=0)
    with pytest.raises(fg.RequiredRuleError, match="absent is required"):
        fg.export(
            model, (x,), backend=fg.Backend([fg.Rule(lambda x: x.sin(), lambda x: x, name="absent", required=True)])
        )


def test_aot_inductor_takes_the_program(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    program = fg.export(model, (torch.randn(3, 4),), backend=fg.Backend([HALVED]), dynamic_shapes=({0: ROWS},))
    path = torch._inductor.aoti_compile_and_package(reloaded(program), package_path=str(tmp_path / "model.pt2"))
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x := torch.randn(5, 4)), model(x))


def test_a_rule_that_holds_for_only_some_of_the_sizes():
    rule = fg.Rule(lambda x: x * x.sigmoid(), lambda x: F.silu(x), when=lambda x: x.shape[0] <= 8, name="few_rows")

    def asking(graph):
        return bool(graph.find_nodes(op="placeholder")[0].meta["val"].shape[0] <= 8)

    def export(rows, rule=rule):
        backend = fg.Backend([rule])
        return fg.export(lambda x: x * x.sigmoid(), (torch.ones(3),), backend=backend, dynamic_shapes=({0: rows},))

    assert calls(export(torch.export.Dim("rows", max=8))) == ["aten.silu.default"]
    with unittest.TestCase().assertLogs("fxgraft") as logs:
        assert "aten.silu.default" not in calls(export(ROWS))
    assert "no site of the rule few_rows" in logs.output[0]
    with pytest.raises(ValueError, match=r"asking asks whether .* <= 8"):
        export(ROWS, asking)


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        ({"args": torch.ones(2)}, "tuple"),
        ({"model": nn.Tanh}, "module or a function"),
        ({"backend": "inductor"}, "fg.Backend"),
        ({"backend": fg.Backend(post_grad_passes=[HALVED])}, "inside Inductor"),
        ({"model": lambda x: x.t_() + 1, "args": (torch.ones(2, 2),)}, "reshapes an input"),
    ],
)
def test_bad_arguments(arguments, saying):
    with pytest.raises((TypeError, ValueError), match=saying):
        fg.export(**{"model": nn.Tanh(), "args": (torch.ones(2),)} | arguments)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("wrap", [lambda fast: fast, nn.Sequential])
def test_torchs_export_of_a_compiled_model_raises(strict, wrap):
    with pytest.raises(Exception, match=r"use fg\.export"):
        torch.export.export(wrap(fg.compile(nn.Linear(2, 2))), (torch.ones(2),), strict=strict)
