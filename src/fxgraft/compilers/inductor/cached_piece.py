"""A piece that is stored as torch stores it: an entry of Inductor's FX graph cache, with its Triton binaries."""

from __future__ import annotations

import pickle
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.compilers.inductor import config


class CachedPiece:
    """Calls Inductor's `CompiledFxGraph` for a piece directly. It can be pickled if Inductor has cached it.

    `entries` are the settings that it was compiled under, and `held` the constants that it takes before its inputs.
    """

    def __init__(self, compiled: Any, entries: Mapping[str, Any], held: Sequence[Any]) -> None:
        self.source: str = compiled.source_code
        self._compiled, self._held = compiled, held
        self._entries = {name: value for name, value in entries.items() if isinstance(value, (int, float, str))}

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._compiled([*self._held, *args])

    def __reduce__(self) -> Any:
        from torch._inductor.codecache import FxGraphCache

        # The live graph will not do: its Triton kernels cannot be pickled once they have been loaded.
        key = self._compiled._fx_graph_cache_key
        for candidate, content, *_ in FxGraphCache.iterate_over_candidates(True, None, key) if key else ():
            if candidate.source_code == self.source:
                return _load, (content, self._entries, self._held)
        raise Unkeyable("a piece is not in Inductor's FX graph cache, from which its kernels are taken")


def _load(content: bytes, entries: Mapping[str, Any], held: Sequence[Any]) -> CachedPiece:
    """Take the steps of a hit in torch's AOTAutograd cache. Any that raises makes the warm start a miss."""
    from torch._inductor import compile_fx  # noqa: F401  This registers the `extern_kernels`.
    from torch._inductor.codecache import FxGraphCache
    from torch._inductor.output_code import CompiledFxGraphConstants
    from torch._inductor.select_algorithm import extern_kernels

    constants = CompiledFxGraphConstants()
    with config.configured(entries):
        compiled, _ = FxGraphCache.cache_hit_post_compile(pickle.loads(content), {}, constants)
        if compiled is None:
            raise OSError("Inductor could not write a piece's code to its cache folder")
        compiled.post_compile([], constants, compiled.fx_kwargs)
    for name in re.findall(r"\bextern_kernels\.(\w+)", compiled.source_code):
        getattr(extern_kernels, name)  # One that is missing would raise in the middle of a call.
    return CachedPiece(compiled, entries, held)
