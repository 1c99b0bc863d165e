"""Compiling a function once, apart from everything else that Dynamo has compiled."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, pgo, utils
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit
from torch._inductor.exc import InductorError

from fxgraft._torch import versions
from fxgraft.capture import later_frames

__all__ = ["FailOnRecompileLimitHit"]


_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters


@contextmanager
def compiled_apart(function: Callable[..., Any], backend: Any, dynamic: bool | None) -> Iterator[Callable[..., Any]]:
    """Compile a function for a block. It neither learns from other compiles nor uses up their recompile limit."""
    options: Any = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
    with apart(lambda held: held is backend, _CAN_ISOLATE), config.patch(fail_on_recompile_limit_hit=True):
        context = torch._dynamo.optimize(backend, dynamic=dynamic, **options)
        if versions.is_tested():
            later_frames.watch(context, None, later_frames.LaterFrame.with_fewer_breaks)
        yield context(function)


@contextmanager
def apart(is_ours: Callable[[Any], object], isolated: bool = False) -> Iterator[None]:
    """For a block, learn no dynamic sizes from other compiles. Then drop what was compiled with our backends."""
    in_use = set(_compiled_codes())
    seen, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(suppress_errors=False, automatic_dynamic_local_pgo=False):
            yield
    finally:
        pgo._CODE_STATE = seen
        with convert_frame.compile_lock:
            for code in _compiled_codes():
                ours = [_is_for(entry, is_ours) for entry in eval_frame._debug_get_cache_entry_list(code)]
                # Entries that are not isolated count against the user's limit, and one recompile is the lesser harm.
                crowds = not isolated and any(ours) and len(ours) > config.recompile_limit // 2
                if crowds or (code not in in_use and all(ours)):
                    eval_frame.reset_code(code)
        for key, held in list(eval_frame.cached_backends.items()):
            if is_ours(getattr(held, "compiler_fn", held)):
                del eval_frame.cached_backends[key]


@contextmanager
def between_compiles() -> Iterator[bool]:
    """Yield whether no other thread is compiling. If so, none begins to during the block."""
    is_free = convert_frame.compile_lock.acquire(blocking=False)
    try:
        yield is_free
    finally:
        if is_free:
            convert_frame.compile_lock.release()


def sizes_seen() -> Any:
    """Return what Dynamo has noted of the sizes in each frame, from which it learns those that vary."""
    return pgo.get_code_state()


def adopt_copy(seen: Any) -> None:
    """Ready a forked process to compile, given an earlier one's `sizes_seen`. Inductor's workers are not in it."""
    from torch._inductor import config as inductor_config

    inductor_config.compile_threads = 1
    pgo.get_code_state().update(seen or {})


def backward_at_once() -> AbstractContextManager[None]:
    """For a block, have a backward graph compiled with its forward graph, and not at its first use."""
    from torch._functorch import config as functorch_config

    return functorch_config.patch(force_non_lazy_backward_lowering=True)


def _compiled_codes() -> list[CodeType]:
    codes = [reference() for reference in convert_frame.input_codes.seen]
    return [code for code in codes if code is not None and eval_frame._debug_get_cache_entry_list(code)]


def _is_for(entry: Any, is_ours: Callable[[Any], object]) -> bool:
    """Return whether a cache entry is ours, or has no backend, as when its guarded objects have died."""
    held = getattr(entry, "backend", None)
    return held is None or bool(is_ours(getattr(held, "compiler_fn", held)))


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what was given to `torch.compile`, if `function` came from it."""
    if isinstance(function, eval_frame.OptimizedModule):
        return function._orig_mod
    if getattr(function, "_torchdynamo_disable", False):  # Given it directly, `torch.compile` would undo that.
        return lambda *args, **kwargs: function(*args, **kwargs)
    return eval_frame.innermost_fn(function)


def recompile_reason() -> str | None:
    """Return the guard that failed, if the frame now being compiled was compiled before."""
    context = utils.get_metrics_context()
    return context._metrics.get("recompile_reason") if context.in_progress() else None


def cause_of(error: BaseException) -> BaseException:
    """Return the error inside Dynamo's and Inductor's wrappers."""
    while isinstance(error, (BackendCompilerFailed, InductorError)):
        error = error.inner_exception
    return error
