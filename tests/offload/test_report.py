import json

import torch.nn.functional as F
from mocks import Mock
from watching import tensors

import fxgraft as fg


def checked(**options):
    backend = fg.Backend(compiler="eager", offload=fg.Offload(Mock(but=["aten::tanh", "aten::silu"]), min_block_size=1))
    return fg.check(lambda x: F.silu(x.t().exp()).cos().tanh(), tensors((4, 4)), backend=backend, **options)


def test_the_report_gives_coverage_and_reasons():
    report = checked()
    assert report.ok and report.coverage == json.loads(report.to_json())["coverage"] == 0.75
    assert "75.0%" in str(report) and "1 aten::tanh: it is not supported by Mock" in str(report)


def test_expect_and_forbid_look_inside_blocks():
    checked(expect={"aten::t": 1, "aten::exp": 1, "aten::sigmoid": 1, "aten::tanh": 1}, forbid=[F.silu]).assert_ok()
    assert checked(forbid=["aten::exp"]).forbidden == ["aten::exp"]


def test_offloaded_blocks_can_be_asked_about_alone():
    checked(expect_offloaded={"aten::exp": 1}, forbid_offloaded=["aten::tanh"]).assert_ok()
    report = checked(expect_offloaded=["aten::tanh"], forbid_offloaded=["aten::cos"])
    assert (report.ok, report.missing, report.forbidden) == (False, ["aten::tanh"], ["aten::cos"])
    assert all("offloaded blocks" in each for each in report.failures)
