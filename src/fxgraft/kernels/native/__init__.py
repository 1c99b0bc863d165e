"""Our C++ kernels: one library for each dtype, built on first use, whose ops are `torch.ops.fxgraft_<dtype>`."""

from __future__ import annotations

import ctypes
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import native
from fxgraft.cache.machine import machine
from fxgraft.cache.store import Cache
from fxgraft.graph.values import dtype_name

log = logging.getLogger(__name__)

_SOURCES = (
    *("native/abi", "native/tensors", "native/vectors", "native/panels", "linear/depths_in_lanes"),
    *("linear/rows_in_lanes", "linear/outputs_in_lanes", "linear/few_rows", "linear/packed", "int8/int8"),
    *("linear/side_by_side", "attention/attention", "conv/conv"),
)
_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}


def channels_last(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Return the strides of that order, also for the dimensions of size 1, for which oneDNN may give others."""
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def convolved(x: Tensor, channels: int, axes: Iterable[Sequence[int]]) -> Tensor:
    """Return an empty channels-last result. Each axis has its taps, stride, padding and dilation."""
    spans = zip(x.shape[2:], axes, strict=True)
    height, width = ((side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, (taps, step, pad, gap) in spans)
    shape = x.shape[0], channels, height, width
    return x.new_empty_strided(shape, channels_last(shape))


def _side_by_side(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(*x.shape[:-1], outputs) for outputs in layers[3::4])


_FAKES: dict[str, Callable[..., Any]] = {
    "conv": lambda x, packed, bias, addend, relu, *axes: convolved(x, len(bias), [axes[:4], axes[4:]]),
    "conv_onto": lambda *args: None,
    "few_rows": lambda x, weight, *rest: x.new_empty(*x.shape[:-1], len(weight)),
    "packed_linear": lambda x, packed, bias, outputs: x.new_empty(*x.shape[:-1], outputs),
    "int8_linear": lambda x, packed, scales, bias: x.new_empty(*x.shape[:-1], len(scales)),
    "two_linears": _side_by_side,
    "three_linears": _side_by_side,
    "attention": lambda query, key, value, *rest: query.new_empty(*query.transpose(1, 2).shape[:3], value.shape[3]),
}
_loaded: dict[torch.dtype, Any] = {}
_lock = threading.RLock()
_latest: Cache | None = None


def keep_in(cache: Cache | None) -> None:
    """Name the cache for a library that is first needed in a call, where no compile is there to give one."""
    global _latest
    _latest = cache


def start(dtype: torch.dtype, cache: Cache | None) -> None:
    """Start the build that `load` would wait for."""
    if dtype in _FLAGS and dtype not in _loaded and not (cache and cache.get("library", _key(dtype))):
        _build(dtype, namespace_of(dtype))


def load(dtype: torch.dtype, cache: Cache | None = None) -> Any:
    """Return the ops for a dtype, or None if there are none or they cannot be built. The library is kept in `cache`."""
    with _lock:
        if dtype not in _loaded:
            cache = cache or _latest
            stored = cache and dtype in _FLAGS and cache.get("library", _key(dtype))
            _loaded[dtype] = _open(dtype, namespace_of(dtype), stored or None) if dtype in _FLAGS else None
        if cache and _loaded[dtype] and not cache.has("library", _key(dtype)):
            cache.put("library", _key(dtype), _loaded[dtype][1])
        return _loaded[dtype] and _loaded[dtype][0]


def ops_for(tensor: Tensor) -> Any:
    """Return the ops for a tensor's dtype, or raise `NotImplementedError`, by which a candidate declines."""
    ops = load(tensor.dtype) if tensor.is_cpu else None
    if ops is None:
        raise NotImplementedError(f"There is no C++ kernel for {tensor.dtype} on {tensor.device}")
    return ops


def load_for(names: Iterable[str], cache: Cache | None) -> None:
    """Load the libraries that hold any of the named ops."""
    keep_in(cache)
    namespaces = {name.partition("::")[0] for name in names}
    for dtype in _FLAGS:
        if namespace_of(dtype) in namespaces:
            load(dtype, cache)


def namespace_of(dtype: torch.dtype) -> str:
    return f"fxgraft_{dtype_name(dtype)}"


NAMESPACES = tuple(map(namespace_of, _FLAGS))


def source_of(name: str) -> str:
    return (files("fxgraft.kernels") / f"{name}.cpp").read_text(encoding="utf-8")


@functools.cache
def _source() -> str:
    return "\n".join(map(source_of, _SOURCES))


def _key(dtype: torch.dtype) -> str:
    return f"{dtype} {machine()} {_source()}"


def _build(dtype: torch.dtype, namespace: str, *flags: str) -> Callable[[], bytes]:
    own = "-O2", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", f"-DNAMESPACE={namespace}"
    return native.build(_source(), machine(), (*own, *_FLAGS[dtype], *flags))


def _open(dtype: torch.dtype, namespace: str, binary: bytes | None, *flags: str) -> tuple[Any, bytes] | None:
    try:
        binary = binary or _build(dtype, namespace, *flags)()
        native.load(binary, ctypes.CDLL)
    except (RuntimeError, OSError) as error:
        log.info("Our C++ kernels for %s could not be built: %s", dtype, error)
        return None
    for name, fake in _FAKES.items():
        torch.library.register_fake(f"{namespace}::{name}", fake)
    return getattr(torch.ops, namespace), binary
