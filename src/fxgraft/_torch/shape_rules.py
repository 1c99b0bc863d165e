"""Running an op's shape rule, and keeping compiled code in step with it."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def run_body_as_shape_rule(body: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
    """Run `body`, and forget the data-dependent numbers (`x.item()`) that it made but no output size holds."""
    shape_env = getattr(getattr(inputs[0], "fake_mode", None), "shape_env", None) if inputs else None
    if shape_env is None:
        return body()
    from torch.fx.experimental.symbolic_shapes import free_symbols

    before = set(shape_env.pending_fresh_unbacked_symbols)
    result = body()
    if pending := shape_env.pending_fresh_unbacked_symbols:
        kept = before.union(*(free_symbols(leaf) for leaf in tree_leaves(result) if leaf is not None))
        pending[:] = [symbol for symbol in pending if symbol in kept]
    return result


def run_on_fakes(function: Callable[[Callable[[torch.Tensor], torch.Tensor]], Any]) -> Any:
    """Call `function` in a new fake mode, giving it the means to turn a real tensor into a fake one."""
    from torch._functorch import config
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(shape_env=ShapeEnv())
    with mode:
        return function(lambda tensor: mode.from_tensor(tensor, static_shapes=True))


def add_to_cache_key(fact: Callable[[], str]) -> None:
    """Make torch's graph caches tell apart compiles of the graph that Dynamo is capturing by `fact()`.

    Those caches know a custom op only by its name, so a changed schema or shape rule would still hit.
    """
    local = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    output = getattr(getattr(local, "current_tx", None), "output", None)
    if output is None or output.should_exit or output.compiler_fn is None:
        return
    if not isinstance(output.compiler_fn, _Keyed):
        output.compiler_fn = _Keyed(output.compiler_fn)
    output.compiler_fn.facts.update(fact().encode())


def drop_compiled_functions() -> None:
    """Make every compiled function be captured again on its next call."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


class _Keyed:
    """This runs the backend of one compile with some facts added to torch's cache keys."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self.backend = backend
        self.facts = hashlib.sha256()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config: Any = getattr(torch.compiler, "config", None)
        if hasattr(config, "cache_key_tag"):
            scope = config.patch(cache_key_tag=config.cache_key_tag + self.facts.hexdigest())
        else:
            scope = import_module("torch._inductor.config").patch(fx_graph_cache=False)
        with scope:
            return self.backend(*args, **kwargs)
