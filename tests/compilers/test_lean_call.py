"""A piece's kernels and C++ ops run with no Python in between, and the asserts that can fail stay."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fxgraft as fg
from fxgraft._torch import native

SOURCE = """
#include <stdexcept>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

// Gives x * gain + shift twice, the second time transposed in memory if `turn`, and notes whether `other` is there.
void affine(uint64_t* stack, uint64_t, uint64_t) {
  const auto x = reinterpret_cast<AtenTensorHandle>(stack[0]);
  const double gain = *reinterpret_cast<double*>(stack + 1);
  const int64_t shift = stack[2] + 100 * (stack[4] != 0), turn = stack[3];
  if (gain < 0) throw std::runtime_error("the gain is negative");
  int64_t* sizes;
  float *from, *to;
  aoti_torch_get_sizes(x, &sizes), aoti_torch_get_data_ptr(x, (void**)&from);
  for (int n = 0; n < 2; ++n) {
    const int64_t strides[] = {n && turn ? 1 : sizes[1], n && turn ? sizes[0] : 1};
    const auto result = reinterpret_cast<AtenTensorHandle*>(stack + n);
    aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(), 0, 0, result);
    aoti_torch_get_data_ptr(*result, (void**)&to);
    for (int64_t at = 0; at < sizes[0] * sizes[1]; ++at) to[at] = from[at] * gain + shift;
  }
  aoti_torch_delete_tensor_object(x);
}

TorchLibraryHandle library;
const bool is_there = aoti_torch_library_init_impl("lean", "CPU", "", 0, &library) ||
                      aoti_torch_library_impl(library, "affine", affine);
"""


@pytest.fixture(scope="module")
def affine():
    schema = "(Tensor x, float gain, SymInt shift, bool turn=False, Tensor? other=None) -> (Tensor, Tensor)"
    torch.library.define("lean::affine", schema)
    torch.library.register_fake("lean::affine", lambda x, *rest: (x.new_empty(x.shape), x.new_empty(x.shape)))
    native.load(native.build(SOURCE, "")(), ctypes.CDLL)
    return torch.ops.lean.affine


@torch.library.custom_op("lean::in_python", mutates_args=())
def in_python(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise KeyError("a NaN")
    return x + 1


in_python.register_fake(torch.empty_like)


def c_calls(function, *args):
    """Return the result, and the names of the C functions that a piece's Python has called."""
    names = []

    def note(frame, event, called):
        if event == "c_call" and frame.f_code.co_filename == "<piece>":
            names.append(called.__name__)

    sys.setprofile(note)
    try:
        return function(*args), names
    finally:
        sys.setprofile(None)


def test_a_users_cpp_op_runs_in_one_plan_with_the_kernels_around_it(affine):
    def model(x):
        first, second = affine(x.sin()[1:], 0.5, len(x))
        third, _ = affine(first * second, 2.0, -3, other=x)
        return third.cos() + first, second[2:].t()

    fast = fg.compile(model, dynamic=True)
    fast(torch.randn(6, 5))
    result, called = c_calls(fast, x := torch.randn(9, 4))
    torch.testing.assert_close(result, model(x), check_stride=True, atol=1e-4, rtol=1e-4)
    assert (called, len(fg.starts(fast))) == (["clear", "run"], 1)


def test_a_python_op_between_plans_keeps_its_own_errors(affine):
    def model(x, index):
        first, second = affine(x.sin(), 0.5, 1)
        return in_python(first.exp())[index] * second.sum(0)

    fast, x, index = fg.compile(model), torch.randn(3, 5), torch.tensor([2, 0])
    torch.testing.assert_close(fast(x, index), model(x, index))
    with pytest.raises(KeyError, match="a NaN"):
        fast(x / 0, index)
    with pytest.raises(RuntimeError, match="index out of bounds"):
        fast(x, index + 1)


def test_a_cpp_op_that_fails_or_has_other_strides_than_its_fake_raises(affine):
    failing, turning = fg.compile(lambda x: affine(x, -1.0, 0)), fg.compile(lambda x: affine(x, 1.0, 0, True)[1].sin())
    for _ in range(2):  # Torch makes the first call under a dispatch mode, and so in Python.
        with pytest.raises(RuntimeError, match=r"the gain is negative|as torch has logged"):
            failing(torch.randn(3, 5))
        with pytest.raises(AssertionError, match=r"(?s)stride.*lean\.affine|lean\.affine.* strides"):
            turning(torch.randn(3, 5))


def test_a_division_by_zero_raises_in_its_own_thread_alone():
    fast, ones = fg.compile(lambda x, y: x // y), torch.ones(200_000, dtype=torch.int64)
    fast(ones, ones.clone())

    def failures(divisor):
        count = 0
        for _ in range(50):
            try:
                fast(ones, divisor)
            except RuntimeError as error:
                count += "ZeroDivisionError" in str(error)
        return count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(failures, [ones.clone(), ones * 0])) == [0, 50]


@torch.library.custom_op("lean::turned", mutates_args=())
def turned(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


turned.register_fake(lambda x: x.new_empty(x.shape))


@pytest.mark.parametrize("split_at", [(), ["lean::turned"]], ids=["inside", "outside"])
def test_a_result_with_other_strides_than_its_fake_is_never_misread(split_at):
    fast = fg.compile(lambda x: turned(x).sin(), fg.Backend(split_at=split_at))
    with pytest.raises(AssertionError, match="stride"):
        fast(torch.randn(3, 5))
