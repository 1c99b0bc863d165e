import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxgraft as fg


def rounded(x, weight, bias):
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-6) / 127
    return F.linear(x, (weight / scale).round() * scale, bias)


def lossy(tolerance=0.03):
    return fg.Rule(fg.patterns.linear, rounded, tolerance=tolerance, name="int8")


def check(*passes, compiler="eager", **options):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).requires_grad_(False)
    return fg.check(model, (torch.randn(4, 16),), backend=fg.Backend(passes, compiler=compiler), **options)


def test_sites_pass_within_the_tolerance_and_the_output_is_measured(tmp_path):
    report = check(lossy())
    assert report.ok and 1e-4 < report.error.relative < 0.03 and 1e-4 < report.losses["int8"].error < 0.03
    assert json.loads(report.to_json())["error"]["relative"] == report.error.relative
    report.to_html(tmp_path / "page.html")
    assert "error at the output" in str(report) and "error at the output" in (tmp_path / "page.html").read_text()


def test_a_site_beyond_the_tolerance_is_blamed():
    report = check(lossy(1e-4))
    assert report.blame.name == "int8" and "tolerance is 0.01%" in report.blame.reason
    with pytest.raises(AssertionError):
        exec(report.blame.repro, {})


def off_by(factor, marker):
    def compiler(module, inputs):
        is_hit = fg.graph.find(module, marker) is not None
        return lambda *args: [result * (factor if is_hit else 1) for result in module(*args)]

    return compiler


def test_a_smaller_fault_elsewhere_is_still_blamed():
    nearly = fg.Rule(lambda x: x.tanh(), lambda x: x.tanh() * 1.001, name="nearly")
    assert check(lossy(), nearly).blame.name == "nearly"
    assert check(lossy(), compiler=off_by(1.001, "aten::tanh")).blame.name == "compiler"


def test_a_compiler_that_fails_on_the_replacement_is_blamed():
    assert check(lossy(), compiler=off_by(1.5, "aten::round")).blame.name == "compiler"


def test_the_int8_rules_pass_a_check_where_they_are_told_to_fire():
    report = check(*fg.int8_rules(only=["0", "2"], skip=["2"]))
    assert report.ok and report.matches == {"int8_linear": 1} and 1e-4 < report.losses["int8_linear"].error < 0.03


def test_check_rule():
    def verdict(tolerance):
        return fg.check_rule(
            fg.Rule(lambda x: x * 2, lambda x: x * 2.04, example=(torch.ones(8),), tolerance=tolerance)
        )

    assert verdict(0.03).ok and "tolerance is 1%" in verdict(0.01).failures[0]


@pytest.mark.parametrize("tolerance", [-1, float("nan"), "3%", True])
def test_bad_tolerance(tolerance):
    with pytest.raises((TypeError, ValueError), match="tolerance"):
        lossy(tolerance)
