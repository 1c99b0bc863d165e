"""The asserts that can fail stay in a piece's call."""

import pytest
import torch

import fxgraft as fg


@torch.library.custom_op("lean::turned", mutates_args=())
def turned(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


turned.register_fake(lambda x: x.new_empty(x.shape))


@pytest.mark.parametrize("split_at", [(), ["lean::turned"]], ids=["inside", "outside"])
def test_a_result_with_other_strides_than_its_fake_is_never_misread(split_at):
    fast = fg.compile(lambda x: turned(x).sin(), fg.Backend(split_at=split_at))
    with pytest.raises(AssertionError, match="stride"):
        fast(torch.randn(3, 5))
