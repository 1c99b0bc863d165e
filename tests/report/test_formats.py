"""The report as text and as JSON."""

import json

import torch
from testing.small_model import build, check, innocents, rms_norm

import fxgraft as fg


def test_text_and_json_hold_the_same_facts():
    wrong = fg.Rule(fg.patterns.rms_norm, lambda x, weight, eps: rms_norm(x, weight, 0.1), name="[bold]wrong[/]")
    shy = fg.Rule(fg.patterns.swiglu, lambda gate, up: gate, when=lambda gate, up: False, name="shy")
    report = check(*build(), wrong, shy, innocents()[1], forbid=["aten::tanh"])
    text, data = str(report), json.loads(report.to_json())

    assert text.startswith("FAILED  Model") and "blame: [bold]wrong[/]" in text
    assert "shy has no site" in text and "`when` said no" in text and "layers.0 (" in text
    assert all(each in text for each in report.failures)
    assert (data["ok"], data["failures"], data["forbidden"]) == (False, report.failures, ["aten::tanh"])
    assert data["matches"] == {"[bold]wrong[/]": 2, "shy": 0, "shifted": 2}
    assert (data["pieces"], data["unique_pieces"]) == (report.pieces, report.unique_pieces)
    assert data["blame"]["where"]["module"] == "layers.0.norm" and data["blame"]["repro"] == report.blame.repro
    assert [each["where"]["module"] for each in data["refusals"]] == ["layers.0", "layers.1"]
    assert data["error"]["largest"] > data["error"]["tolerance"] > 0


def test_a_nan_still_gives_strict_json():
    report = check(lambda x: x.tanh() * x, (-torch.ones(4),), fg.Rule(lambda x: x.tanh() * x, lambda x: x.log()))
    assert json.loads(report.to_json())["error"]["largest"] is None
