"""A linear layer for inputs of few rows, where the time goes into reading the weight."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable
from importlib.resources import files

import torch
from torch import Tensor

from fxgraft._torch import native
from fxgraft.cache.machine import machine
from fxgraft.cache.store import Cache

log = logging.getLogger(__name__)

_PARTS = ("vectors", "depths_in_lanes", "rows_in_lanes", "outputs_in_lanes", "linear")
_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
_functions: dict[torch.dtype, Callable[..., int] | None] = {}


def prepare(dtype: torch.dtype, cache: Cache | None) -> None:
    """Starts the build that `load` would wait for."""
    if dtype in _FLAGS and dtype not in _functions and _stored(dtype, cache) is None:
        _build(dtype)


def load(dtype: torch.dtype, cache: Cache | None = None) -> bool:
    """Makes the kernel for `dtype` ready. False if there is none, or it cannot be built."""
    if dtype not in _functions:
        _functions[dtype] = _load(dtype, cache) if dtype in _FLAGS else None
    return _functions[dtype] is not None


def load_stored(cache: Cache) -> None:
    """Makes ready the kernels that need no build."""
    for dtype in _FLAGS:
        if dtype not in _functions and _stored(dtype, cache) is not None:
            load(dtype, cache)


def _source() -> str:
    return "\n".join((files(__package__) / "cpp" / f"{name}.cpp").read_text(encoding="utf-8") for name in _PARTS)


def _build(dtype: torch.dtype) -> Callable[[], bytes]:
    return native.build(_source(), ("-ffp-contract=fast", *_FLAGS[dtype]))


def _key(dtype: torch.dtype) -> str:
    return f"{dtype} {machine()} {_source()}"


def _stored(dtype: torch.dtype, cache: Cache | None) -> bytes | None:
    return None if cache is None else cache.get("library", _key(dtype))


def _load(dtype: torch.dtype, cache: Cache | None) -> Callable[..., int] | None:
    try:
        if (binary := _stored(dtype, cache)) is None:
            binary = _build(dtype)()
            if cache is not None:
                cache.put("library", _key(dtype), binary)
        function = native.load(binary, ctypes.CDLL).linear
    except (RuntimeError, OSError) as error:
        log.info("The linear kernel for few rows could not be built: %s", error)
        return None
    function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 6
    return function


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of 2-D CPU tensors. Right for any number of rows, and meant for up to about 128."""
    (rows, depth), (outputs, weight_depth), steps = x.shape, weight.shape, weight.stride()
    dtype = x.dtype
    fits = (
        weight.dtype is dtype
        and weight_depth == depth
        and 1 in steps
        and (bias is None or (bias.dtype is dtype and bias.shape == (outputs,)))
    )
    function = _functions[dtype] if fits and rows and load(dtype) else None
    if function is None:
        return torch.nn.functional.linear(x, weight, bias)
    x, out = x.contiguous(), x.new_empty(rows, outputs)
    bias = None if bias is None else bias.contiguous()
    pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
    if function(*pointers, rows, outputs, depth, *steps, torch.get_num_threads()):
        raise MemoryError(f"The linear kernel has no memory for a float32 copy of its {rows} x {depth} input")
    return out
