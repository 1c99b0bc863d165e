"""A linear layer for inputs of few rows, where the time goes into reading the weight."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable
from importlib.resources import files

import torch
from torch import Tensor

from fxgraft._torch import native
from fxgraft.runtime.cache import Cache
from fxgraft.runtime.machine import machine

log = logging.getLogger(__name__)

_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
_functions: dict[torch.dtype, tuple[Callable[..., int], Callable[..., int]] | None] = {}


def load(dtype: torch.dtype, cache: Cache | None = None) -> bool:
    """Makes the kernel for `dtype` ready. False if there is none, or it cannot be built."""
    if dtype not in _functions:
        _functions[dtype] = _load(dtype, cache) if dtype in _FLAGS else None
    return _functions[dtype] is not None


def load_stored(cache: Cache) -> None:
    """Makes ready the kernels that need no build."""
    for dtype in _FLAGS:
        if dtype not in _functions and cache.get("library", _key(dtype)) is not None:
            load(dtype, cache)


def _source() -> str:
    return files(__package__).joinpath("few_rows.cpp").read_text()


def _key(dtype: torch.dtype) -> str:
    return f"{dtype} {machine()} {_source()}"


def _load(dtype: torch.dtype, cache: Cache | None) -> tuple[Callable[..., int], Callable[..., int]] | None:
    key = _key(dtype)
    try:
        if (binary := cache and cache.get("library", key)) is None:
            binary = native.build(_source(), ("-ffp-contract=fast", *_FLAGS[dtype]))
            if cache is not None:
                cache.put("library", key, binary)
        library = native.load(binary, ctypes.CDLL)
    except (RuntimeError, OSError) as error:
        log.info("The linear kernel for few rows could not be built: %s", error)
        return None
    for function in (library.linear_few_rows, library.linear_depth_first):
        function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 5
    return library.linear_few_rows, library.linear_depth_first


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of 2-D CPU tensors. Right for any number of rows, and meant for up to about 64."""
    (rows, depth), (outputs, weight_depth), (row_step, step) = x.shape, weight.shape, weight.stride()
    dtype = x.dtype
    fits = (
        weight.dtype is dtype
        and weight_depth == depth
        and (step == 1 or row_step == 1)
        and (bias is None or (bias.dtype is dtype and bias.shape == (outputs,)))
    )
    functions = _functions[dtype] if fits and rows and load(dtype) else None
    if functions is None:
        return torch.nn.functional.linear(x, weight, bias)
    function, stride = (functions[0], row_step) if step == 1 else (functions[1], step)
    x, out = x.contiguous(), x.new_empty(rows, outputs)
    bias = None if bias is None else bias.contiguous()
    pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
    if function(*pointers, rows, outputs, depth, stride, torch.get_num_threads()):
        raise MemoryError(f"The linear kernel has no memory for a float32 copy of its {rows} x {depth} input")
    return out
