import itertools

import pytest
import torch
import torch.nn.functional as F

from fxgraft.kernels.linear import few_rows

NARROWER = [("-mno-avx512f",)] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []


@pytest.fixture(params=itertools.product([torch.float32, torch.bfloat16], [(), *NARROWER]), ids=str)
def dtype(request, monkeypatch):
    dtype, flags = request.param
    monkeypatch.setattr(few_rows, "_functions", {})
    monkeypatch.setitem(few_rows._FLAGS, dtype, few_rows._FLAGS[dtype] + flags)
    assert few_rows.load(dtype)
    return dtype


def assert_right(x, weight, bias):
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    rtol = torch.finfo(x.dtype).eps / 2
    torch.testing.assert_close(few_rows.linear(x, weight, bias).double(), exact, rtol=rtol, atol=1e-4, equal_nan=True)


def test_every_remainder_of_every_size(dtype):
    sizes = [0, 1, 2, 3, 4, 7, 13, 32, 45, 59], [0, 1, 4, 7, 24, 130], [0, 1, 8, 18, 47, 320]
    for rows, outputs, depth in itertools.product(*sizes):
        x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, depth), (outputs, depth), (outputs,)])
        assert_right(x, weight, bias if depth % 4 else None)
        assert_right(x, weight.T.contiguous().T, bias if depth % 4 else None)


@pytest.mark.parametrize("rows", [3, 15])
def test_strided_operands(dtype, rows):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(40, rows), (20, 50), (20,)])
    assert_right(x.T, weight[::2, 3:43], bias[::2])
    assert_right(x.T[:, :10], weight[::2, 3:43].T, None)


@pytest.mark.parametrize("rows", [2, 15])
def test_nan_and_infinity_stay_in_their_row_and_column(dtype, rows):
    x, weight = torch.rand(rows, 38).to(dtype) + 1, torch.rand(6, 38).to(dtype) + 1
    x[0, 3], weight[4, 0], weight[1, 36] = torch.nan, torch.inf, -torch.inf
    assert_right(x, weight, None)


def test_the_weight_is_read_live(dtype):
    x, weight = torch.ones(1, 32, dtype=dtype), torch.ones(4, 32, dtype=dtype)
    assert few_rows.linear(x, weight, None)[0, 0] == 32
    weight.data.mul_(2)
    assert few_rows.linear(x, weight, None)[0, 0] == 64


def test_what_the_kernel_cannot_take_goes_to_torch():
    x, weight = torch.randn(2, 8), torch.randn(8, 8)
    for args in [
        (x, torch.randn(8, 16)[:, ::2], None),
        (x.double(), weight.double(), None),
        (x, weight, torch.ones(1)),
    ]:
        assert torch.equal(few_rows.linear(*args), F.linear(*args))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        few_rows.linear(x, weight[:, :4], None)


def test_without_a_compiler_it_is_no_candidate_and_still_right(monkeypatch):
    def fail(source, flags):
        raise RuntimeError("No working C++ compiler")

    monkeypatch.setattr(few_rows.native, "build", fail)
    monkeypatch.setattr(few_rows, "_functions", {})
    assert_right(torch.randn(2, 8), torch.randn(3, 8), None)
    assert not few_rows.load(torch.float32)
