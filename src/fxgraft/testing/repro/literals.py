"""Values as Python source. Text from the user gets into a script only through `repr`."""

from __future__ import annotations

import base64
import math
import textwrap
import zlib
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch.fakes import span
from fxgraft._torch.operators import OpOverload, OpOverloadPacket, overload_name, packet_name
from fxgraft.testing.values.tensors import has_storage
from fxgraft.testing.values.tolerance import dense

_SPELLED_OUT = 64

UNPACK = """def unpack(text, dtype):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype)"""


class NoSource(Exception):
    """A value cannot be written into a script."""


def literal(value: Any) -> str:
    if isinstance(value, Tensor):
        return exact(value)
    if type(value) is float and not math.isfinite(value):
        return f"float({str(value)!r})"
    if value is None or value is Ellipsis or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, (OpOverload, OpOverloadPacket)):
        name = packet_name(value).replace("::", ".") + (
            f".{overload_name(value)}" if isinstance(value, OpOverload) else ""
        )
        return f"torch.ops.{name}"
    raise NoSource(type(value).__name__)


def exact(tensor: Tensor) -> str:
    """The same values, with the same strides."""
    tensor = tensor.detach() if has_storage(tensor) else dense(tensor)
    flat = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,)).resolve_conj().cpu()
    if flat.numel() <= _SPELLED_OUT:
        data = f"torch.tensor([{', '.join(map(literal, flat.tolist()))}], dtype={tensor.dtype})"
    else:
        packed = base64.b64encode(zlib.compress(flat.clone().view(torch.uint8).numpy().tobytes())).decode()
        data = f"unpack({packed!r}, {tensor.dtype})"
    return _laid_out(data, tensor)


def similar(tensor: Tensor) -> str:
    """Random values of the same size and spread, with the same strides."""
    if not (has_storage(tensor) and tensor.is_floating_point() and tensor.numel() > 1):
        return exact(tensor)
    values = tensor.detach().double()
    if not values.isfinite().all():
        return exact(tensor)
    data = f"torch.randn({span(tensor.shape, tensor.stride())}).mul({values.std():.3g}).add({values.mean():.3g})"
    return _laid_out(data if tensor.dtype == torch.float32 else f"{data}.to({tensor.dtype})", tensor)


def comment(text: str) -> str:
    shown = "".join(each if each.isprintable() else " " for each in text)
    return "\n".join(f"# {line}" for line in textwrap.wrap(shown, 110, break_long_words=False, break_on_hyphens=False))


def _laid_out(data: str, tensor: Tensor) -> str:
    data += "" if tensor.device.type == "cpu" else f".to({str(tensor.device)!r})"
    if not tensor.is_contiguous():
        return f"{data}.as_strided({tuple(tensor.shape)}, {tensor.stride()})"
    return data if tensor.dim() == 1 else f"{data}.view({tuple(tensor.shape)})"
