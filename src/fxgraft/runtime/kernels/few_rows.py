"""A linear layer for inputs of few rows, where the time goes into reading the weight."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable
from importlib.resources import files

import torch
from torch import Tensor

from fxgraft._torch.native import load_library
from fxgraft.ops import op

logger = logging.getLogger(__name__)

_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}


@op("fxgraft::linear_few_rows")
def linear_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a 2-D `x`. The kernel is right for any number of rows, and meant for up to about 32."""
    return torch.nn.functional.linear(x, weight, bias).contiguous()


def fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel takes these tensors, real or fake. It builds nothing."""
    return (
        x.dtype is weight.dtype
        and x.dtype in _FLAGS
        and x.ndim == weight.ndim == 2
        and x.shape[1] == weight.shape[1]
        and weight.stride()[1] == 1
        and (bias is None or (bias.dtype is x.dtype and bias.shape == weight.shape[:1]))
    )


@functools.cache
def built(dtype: torch.dtype) -> Callable[..., int] | None:
    """The kernel for `dtype`, built on first use; None where that fails, and the op then runs `F.linear`."""
    source = files(__package__).joinpath("few_rows.cpp").read_text()
    try:
        function = load_library(source, ("-ffp-contract=fast", *_FLAGS[dtype])).linear_few_rows
    except (RuntimeError, OSError) as error:
        logger.warning("The linear kernel for few rows could not be built, so F.linear runs in its place: %s", error)
        return None
    function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 5
    return function


@linear_few_rows.kernel("cpu", when=fits)
def streaming(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    function = built(x.dtype)
    rows, depth = x.shape
    if function is None or rows == 0:
        return linear_few_rows.reference(x, weight, bias)
    outputs = weight.shape[0]
    x, out = x.contiguous(), x.new_empty(rows, outputs)
    bias = None if bias is None else bias.contiguous()
    pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
    if function(*pointers, rows, outputs, depth, weight.stride()[0], torch.get_num_threads()):
        raise MemoryError(f"linear_few_rows has no memory for a float32 copy of its {rows} x {depth} input")
    return out
