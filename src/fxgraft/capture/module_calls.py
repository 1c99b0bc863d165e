"""The module behind a call, and taking its calls over for a block through the attribute that `compile` sets."""

from __future__ import annotations

import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

CALL = "_compiled_call_impl"

_lock = threading.Lock()
_blocks: Counter[tuple[int, str]] = Counter()
"""For a module and a name, how many blocks that have set it are open, in any thread."""


def owner_of(model: Any) -> Any:
    """Return the object that a method is bound to, and any other model itself."""
    return getattr(model, "__self__", model)


def module_of(model: Any) -> nn.Module | None:
    """Return the module that a model is, or is a method of."""
    owner = model if isinstance(model, nn.Module) else owner_of(model)
    return owner if isinstance(owner, nn.Module) else None


@contextmanager
def overridden(modules: Sequence[nn.Module], methods: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """For a block, give each module these in place of its class's attributes. What it has set itself stays."""
    taken: list[tuple[nn.Module, str]] = []
    try:
        with _lock:
            for module in modules:
                for name, method in methods.items():
                    if hasattr(type(module), name) and (_blocks[id(module), name] or name not in vars(module)):
                        taken.append((module, name))
                        _blocks[id(module), name] += 1
                        vars(module)[name] = types.MethodType(method, module)
        yield
    finally:
        with _lock:
            for module, name in taken:
                _blocks[id(module), name] -= 1
                if not _blocks[id(module), name]:
                    del _blocks[id(module), name]
                    vars(module).pop(name, None)


def call_plainly(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a module with its hooks, as if nothing had been set."""
    return module._call_impl(*args, **kwargs)
