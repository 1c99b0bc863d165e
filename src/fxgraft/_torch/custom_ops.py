"""The Python code that tracing runs for an op that is not torch's own."""

import inspect
import re
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from fxgraft._torch.operators import OpOverload, packet_name

NAMESPACES = (torch._ops._Ops, torch._ops._OpNamespace)
_TRACED_FIELDS = ("_abstract_fn", "_autocast", "_vmap_fn")
_PYTHON_AUTOGRAD = re.compile(r"(?m)^Autograd\S*: registered at (?!\S+\.(?:cpp|cc|cu|h):)")
_SEEN_BY_TRACING = re.compile(r"(?m)^((?:Autocast|FuncTorch|Functionalize|Python)\w*)\S*: registered at (.+?):\d")


def traced_keys(op: OpOverload) -> dict[str, bool]:
    """Return the op's dispatch keys that tracing goes through, and for each whether its kernel is in Python."""
    return {key: file.endswith(".py") for key, file in _SEEN_BY_TRACING.findall(torch._C._dispatch_dump(op.name()))}


def registering_files(op: OpOverload) -> set[str]:
    """Return the files that made the libraries which have defined the op or given it a kernel."""
    return set(re.findall(r"registered at (.+?):\d", torch._C._dispatch_dump(op.name())))


def tracing_code(op: OpOverload) -> list[Any] | None:
    """Return the op's fake, and its rules for autocast, vmap and modes; None if torch does not show one of them."""
    entry = simple_registry.singleton.find(op.name())
    definition = custom_ops.OPDEFS.get(packet_name(op))
    keys = traced_keys(op)
    if definition is not None:
        own = [value for name, value in sorted(vars(definition).items()) if name.startswith(_TRACED_FIELDS)]
        shown = {key for key in keys if key.startswith("Autocast") or (definition._vmap_fn and "Batched" in key)}
    else:
        own, shown = [entry.fake_impl.kernel and entry.fake_impl.kernel.func], set()
        if getattr(own[0], "__qualname__", "").startswith("_check_pystubs_once."):  # It changes at its first call.
            own = [inspect.getclosurevars(own[0]).nonlocals["func"]]
    rules = {str(key): rule for key, rule in op.py_kernels.items()}
    shown |= {key.name for key in op.py_kernels}
    if op._can_decompose() or any(in_python and key not in shown for key, in_python in keys.items()):
        return None
    return [own, sorted(keys), rules, entry.torch_dispatch_rules._data]


def gradient_code(op: OpOverload) -> list[Any] | None:
    """Return the Python functions that give the op's gradient; None if torch does not show them."""
    definition = custom_ops.OPDEFS.get(packet_name(op))
    if definition is not None:
        return [definition._backward_fn, definition._setup_context_fn]
    return None if _PYTHON_AUTOGRAD.search(torch._C._dispatch_dump(op.name())) else []
