import json
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxgraft as fg

WAYS = {"fg.compile": fg.compile, "torch.compile": lambda model, backend: torch.compile(model, backend=backend)}
X = torch.ones(2, 4)


def fused(gate, up):
    return gate * gate.sigmoid() * up


def backend(**options):
    return fg.Backend([fg.Rule(fg.patterns.swiglu, fused, **options)], compiler="eager")


def cut(x):
    gate = F.silu(x)
    torch._dynamo.graph_break()
    return gate * x.cos()


def in_a_loop(x):
    for _ in range(3):
        x = F.silu(x) * x.cos()
        if x.sum() > 100:
            x = x / 2
    return x


def harmless(x):
    x = x.sin()
    torch._dynamo.graph_break()
    x = F.silu(x) * x.cos()
    torch._dynamo.graph_break()
    return x.tanh()


def test_the_report_has_each_break_and_its_cost(tmp_path):
    report = fg.check(lambda x: harmless(in_a_loop(cut(x))), (X,), backend=backend())
    costs = [(found.where.code, found.cost) for found in report.graph_breaks]
    spelled = "torch._dynamo.graph_break()"
    assert report.ok and not report.notes
    assert sorted(costs, key=str) == sorted(
        [(spelled, {"swiglu": 1}), ("if x.sum() > 100:", {"swiglu": 3}), (spelled, {}), (spelled, {})], key=str
    )
    assert sum(found["cost"].get("swiglu", 0) for found in json.loads(report.to_json())["graph_breaks"]) == 4
    report.to_html(tmp_path / "page.html")
    for text in (str(report), (tmp_path / "page.html").read_text()):
        assert "It costs swiglu 3 sites" in text and "if x.sum()" in text and "Data-dependent" in text


@pytest.mark.parametrize("way", WAYS)
def test_a_break_is_logged_once(way):
    def program(x):
        x = x.sin()
        return x if x.sum() > 0 else -x

    records, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("fxgraft")
    handler.emit = records.append
    logger.addHandler(handler)
    try:
        compiled = WAYS[way](program, backend())
        compiled(X), compiled(X.double())
    finally:
        logger.removeHandler(handler)
    assert ["graph break at" in record.getMessage() for record in records] == [True]
    if way == "fg.compile":
        start = fg.starts(compiled)[0]
        assert "x.sum() > 0" in start.graph_breaks[0].where.code and "graph break at" in str(start)


@pytest.mark.parametrize("way", WAYS)
def test_a_required_rule_with_no_site_raises_before_the_call_writes(way):
    compiled = WAYS[way](lambda x: x.add_(F.silu(x) * x.cos()), backend(required=True, when=lambda gate, up: False))
    for _ in range(2):
        with pytest.raises(fg.RequiredRuleError, match=r"swiglu is required.*`when` said no"):
            compiled(x := X.clone())
        assert torch.equal(x, X)


@pytest.mark.parametrize("way", WAYS)
def test_a_required_rule_need_fire_in_only_one_graph(way):
    compiled = WAYS[way](harmless, backend(required=True))
    for _ in range(2):
        torch.testing.assert_close(compiled(X), harmless(X))
    compiled = WAYS[way](cut, backend(required=True))
    for _ in range(2):
        with pytest.raises(fg.RequiredRuleError, match=r"no site.*graph break at"):
            compiled(X)


@pytest.mark.parametrize("way", WAYS)
def test_a_required_rule_raises_at_the_recompile_limit_and_hides_no_error(way):
    compiled = WAYS[way](lambda x, fails=None: F.silu(x) * (x @ x.mT)[:, :1], backend(required=True))
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(X)
        for _ in range(2):
            with pytest.raises(fg.RequiredRuleError, match=r"runs eagerly.*recompile limit"):
                compiled(X.double())
        with pytest.raises(TypeError):
            compiled(None)
        compiled(X)


@pytest.mark.parametrize("program", [torch.sin, harmless])
def test_the_recompile_limit_shows_once_in_the_starts(program):
    compiled = fg.compile(lambda x: program(x), backend())
    with torch._dynamo.config.patch(recompile_limit=1):
        for x in (X, X.double(), X.half()):
            torch.testing.assert_close(compiled(x), program(x))
    reasons = [start.eager for start in fg.starts(compiled) if start.eager]
    assert len(set(reasons)) == len(reasons) > 0 and all("recompile limit" in reason for reason in reasons)


def test_a_check_reports_a_required_rule():
    report = fg.check(nn.Tanh(), (X,), backend=backend(required=True))
    assert report.failures == ["The rule swiglu is required, but it has no site"] and report.blame is None
    assert fg.check(harmless, (X,), backend=backend(required=True)).ok
