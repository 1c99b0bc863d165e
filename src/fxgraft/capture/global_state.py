"""Torch's settings that a captured graph depends on."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import eval_frame

from fxgraft._torch import sdpa

THREADS = "num threads"
"""Its name among the `modes`."""
_SET_BY_DYNAMIC = ("automatic_dynamic_shapes", "assume_static_by_default")


def is_ordinary() -> bool:
    """Return whether compiled code would run now, with no mode or transform around it."""
    return (
        eval_frame._stance.stance in ("default", "fail_on_recompile", "eager_on_recompile")
        and eval_frame._stance.backend is None
        and not torch._C._len_torch_function_stack()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.fx.traceback.get_current_meta().get("custom")
        and not torch.jit.is_tracing()
        and not torch._dynamo.config.disable
    )


def learns_sizes() -> bool:
    """Return whether Dynamo may make a size dynamic that the user has not marked."""
    return torch._dynamo.config.automatic_dynamic_shapes


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def many_recompiles() -> AbstractContextManager[None]:
    """For a block, let one function be compiled as often as Dynamo allows in all."""
    config = torch._dynamo.config
    return config.patch(recompile_limit=max(config.recompile_limit, config.accumulated_recompile_limit))


def fixed_floats() -> AbstractContextManager[None]:
    """For a block, have Dynamo write Python's floats into the graph, as it does in a layer that may be reused."""
    return torch._dynamo.config.patch(specialize_float=True)


def caches_are_disabled() -> bool:
    return bool(getattr(torch.compiler.config, "force_disable_caches", False))


def modes() -> dict[str, Any]:
    """Return, by name, the settings that Dynamo guards at each call."""
    found = json.loads(GlobalStateGuard().__getstate__())  # type: ignore[arg-type]
    found["inference mode"] = torch.is_inference_mode_enabled()
    return {name.replace("_", " "): value for name, value in found.items()}


def same_modes() -> Callable[[], bool]:
    """Return a test that `modes` are still what they are now."""
    guarded, inference = GlobalStateGuard().check, torch.is_inference_mode_enabled()
    return lambda: guarded() and torch.is_inference_mode_enabled() is inference and is_ordinary()


def settings() -> dict[str, Any]:
    """Return, by name, the settings that are read only while compiling."""
    from torch._functorch import config as functorch_config
    from torch._inductor import config as inductor_config
    from torch.fx.experimental import _config as shapes_config

    entries = {
        f"{config.__name__}.{name}": value
        for config in (torch._dynamo.config, functorch_config, inductor_config, shapes_config, torch.compiler.config)
        for name, value in _entries(config)
        if name not in _SET_BY_DYNAMIC
    }
    backends = torch.backends
    products: Any = backends, backends.cuda.matmul, backends.cudnn, backends.mkldnn, backends.mkldnn.matmul  # type: ignore[attr-defined]
    return entries | {
        "torch.backends": [backends.mkldnn.enabled, backends.cudnn.enabled, backends.mha.get_fastpath_enabled()],
        "the enabled attention kernels": sdpa.enabled_backends(),
        "fp32_precision": [backend.fp32_precision for backend in products],
    }


def _entries(config: Any) -> list[tuple[str, Any]]:
    """Return a config's entries. Sets are left out: they name code to skip, and grow as modules are imported."""
    entries = config.get_config_copy().items()
    idle = ("debug_dir_root", "base_dir", "compile_threads", "repro_level", "recompile_limit", "cache_size_limit")
    idle += ("cpp.cxx",)  # type: ignore[assignment]
    return [
        (name, value)
        for name, value in entries
        if not name.endswith(idle) and not name.startswith("trace.") and not isinstance(value, set)
    ]


def marks(function: Any) -> list[Any]:
    """Return what Dynamo has been told about a function, which decides whether it looks inside."""
    from torch._dynamo import trace_rules

    told = sorted(name for name in getattr(function, "__dict__", ()) if name.startswith(("_dynamo", "_torchdynamo")))
    return [told, trace_rules.is_callable_allowed(function), trace_rules.is_callable_disallowed(function)]
