"""Inductor's settings and tables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from fxgraft._torch.operators import OpOverload

POST_GRAD_HOOK = "post_grad_custom_post_pass"
PARTITION_OPS = "custom_should_partition_ops"
FREEZING = "freezing"
_NO_FREEZING = "Inductor's freezing is not supported: fxgraft keeps weights live, and packs them itself as it tunes."


class MissingCompiler(RuntimeError):
    """Inductor found no C++ compiler."""


def settings(mode: str | None = None, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return `torch.compile`'s `mode` and `options` as entries of Inductor's config. Raise for an unknown one."""
    if not options and not mode:
        return {}
    wrapper = torch._TorchCompileInductorWrapper(mode, None, None)
    for name, value in (options or {}).items():
        try:
            wrapper.apply_options({name: value})
        except RuntimeError as error:
            raise ValueError(
                f"Inductor cannot take the option {name!r}: {str(error).partition(', known options')[0]}"
            ) from None
    if wrapper.config.get(FREEZING):
        raise ValueError(f"{_NO_FREEZING} Leave the option out")
    return wrapper.config


def refuse_global_freezing(entries: Mapping[str, Any]) -> None:
    """Raise where stock Inductor would freeze the weights, because its own config says so."""
    if setting(FREEZING, entries) and not torch.is_grad_enabled():
        raise ValueError(
            f"{_NO_FREEZING} It is set by TORCHINDUCTOR_FREEZING or in Inductor's config. To keep it for other "
            "compiles, pass fg.Backend(inductor_config={'freezing': False})"
        )


def configured(entries: Mapping[str, Any]) -> AbstractContextManager[None]:
    from torch._inductor import config

    return config.patch(dict(entries))


def setting(name: str, entries: Mapping[str, Any]) -> Any:
    from torch._inductor import config

    return entries[name] if name in entries else operator.attrgetter(name)(config)


def post_grad_hooks(entries: Mapping[str, Any]) -> list[Any]:
    """Return the post-grad passes that Inductor would run with these entries."""
    hook = setting(POST_GRAD_HOOK, entries)
    return [] if hook is None else list(hook) if isinstance(hook, (list, tuple)) else [hook]


def custom_pass(run: Callable[[Any], Any], key: Callable[[], str | None], base: str = "CustomGraphPass") -> Any:
    """Return a hook for Inductor's config. Inductor caches its result under `key()`, or not at all if that is None."""
    from torch._inductor import custom_graph_pass

    class Hook(getattr(custom_graph_pass, base)):  # type: ignore[misc]
        reduced: Callable[[], Any] | None = None
        """Gives what `__reduce__` does, for a hook that another process can make again."""

        def __call__(self, subject: Any) -> Any:
            return run(subject)

        def uuid(self) -> str | None:
            return key()

        def __deepcopy__(self, memo: dict[int, Any]) -> Hook:
            return self

        def __reduce__(self) -> Any:  # Inductor pickles its config into its cache keys.
            return (str, (key(),)) if self.reduced is None else self.reduced()

    return Hook()


def decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def is_lowered_by_inductor(op: OpOverload) -> bool:
    """Return whether Inductor writes the op's code itself or takes it apart, and so never calls it."""
    from torch._inductor import lowering

    if op in decompositions() or op._can_decompose():
        return True
    return op in lowering.lowerings and op not in lowering.fallbacks


def partition_name(op: OpOverload) -> str:
    """Return the name by which the scheduler knows exactly this overload."""
    from torch._inductor.utils import get_op_names

    return get_op_names(op)[1]


def require_cpp_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise MissingCompiler("Inductor needs a C++ compiler and found none: install g++ or set CXX") from None
