"""Delegates with warm starts, and with `sizes`."""

import pytest
import torch
from torch import nn

import fxgraft as fg
from fxgraft.offload.options import OffloadError

MODEL = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).requires_grad_(False)
ROWS = {"input": {0: fg.Dim("rows", 2, 64)}}


class Recording:
    """Notes the shapes that it is asked to compile for, and the rows that its code is run on."""

    def __init__(self):
        self.compiled, self.ran, self.fails = [], [], False

    def fingerprint_state(self):
        return {}

    def supports(self, node):
        return True

    def compile(self, module, inputs):
        if self.fails:
            raise RuntimeError("the device is busy")
        nodes = module.graph.find_nodes(op="placeholder")
        (at,) = [at for at, node in enumerate(nodes) if torch.is_tensor(inputs[at]) and not node.meta["weight"]]
        rows = module.graph.output_node().args[0][0].meta["val"].shape[0]
        self.compiled.append(rows if isinstance(rows, int) else f"any, as {len(inputs[at])}")
        return lambda *args: self.ran.append(len(args[at])) or module(*args)


class Static(Recording):
    static_shapes = True


class Raising(Recording):
    def compile(self, module, inputs):
        code = super().compile(module, inputs)
        if isinstance(self.compiled[-1], str):
            raise ValueError("sizes must be fixed")
        return code


class Declining(Recording):
    def supports(self, node):
        return all(isinstance(size, int) for size in node.meta["val"].shape)


def run(delegate, folder, rows, sizes=(), **options):
    offload = fg.Offload(delegate, min_block_size=1, **options)
    fast = fg.compile(MODEL, fg.Backend(compiler="eager", cache=folder, offload=offload, sizes=sizes), dynamic=ROWS)
    for x in (torch.randn(count, 4) for count in rows):
        torch.testing.assert_close(fast(x), MODEL(x))
    (start,) = fg.starts(fast)
    return start


def test_a_warm_start_has_any_delegate_compile_its_blocks_again(tmp_path):
    for warm in (False, True):
        assert run(delegate := Recording(), tmp_path, [3, 5]).warm == warm
        assert (delegate.compiled, delegate.ran) == (["any, as 3"], [3, 5])


def test_a_failed_compile_is_neither_stored_nor_served(tmp_path):
    (failing := Recording()).fails = True
    assert "the device is busy" in run(failing, tmp_path, [3]).not_stored
    run(Recording(), tmp_path, [3])
    assert "the device is busy" in run(failing, tmp_path, [3]).misses[0]


@pytest.mark.parametrize("kind", [Static, Raising, Declining])
def test_a_delegate_with_static_shapes_gets_each_size(tmp_path, kind):
    for again in (False, True):
        start = run(delegate := kind(), tmp_path, [3, 4, 5, 8, 4], sizes=[4, 8])
        assert (delegate.compiled[:2], delegate.ran) == ([4, 8], [4, 8, 4])
        assert start.warm == (again and kind is not Raising)


def test_require_full_holds_for_each_size(tmp_path):
    run(Static(), tmp_path, [4, 8], sizes=[4, 8], require_full=True)
    for folder in (tmp_path, False):
        with pytest.raises(OffloadError, match=r"(?s)5 is not one of sizes=\[4, 8\].*sizes are dynamic"):
            run(Static(), folder, [4, 5], sizes=[4, 8], require_full=True)


def test_the_report_shows_the_blocks_of_the_size_that_runs():
    backend = fg.Backend(compiler="eager", offload=fg.Offload(Static(), min_block_size=1), sizes=[5, 8])
    reports = [fg.check(MODEL, (torch.randn(rows, 4),), backend=backend, dynamic=True) for rows in (5, 6)]
    assert [(report.ok, report.coverage) for report in reports] == [(True, 1), (True, 0)]


@pytest.mark.parametrize("frozen", [False, True])
def test_onnx_runtime_starts_warm_with_other_weights(tmp_path, frozen):
    pytest.importorskip("onnxruntime")
    for warm in (False, True):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2), nn.Softmax(-1))
        offload = fg.Offload(fg.delegates.OnnxRuntime(frozen_weights=frozen), keep_in_torch=["aten::softmax"])
        fast = fg.compile(model, fg.Backend(cache=tmp_path, offload=offload), dynamic=ROWS)
        with torch.no_grad():
            for x in (torch.randn(3, 4), torch.randn(5, 4)):
                torch.testing.assert_close(fast(x), model(x))
        assert [start.warm for start in fg.starts(fast)] == [warm]
