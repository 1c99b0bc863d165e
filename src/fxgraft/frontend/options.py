"""The arguments of one `fg.compile`."""

from __future__ import annotations

from dataclasses import dataclass, field

from fxgraft.backend import Backend
from fxgraft.cache.store import Cache
from fxgraft.capture import global_state
from fxgraft.frontend.background import Jobs
from fxgraft.frontend.dims import NamedDims
from fxgraft.frontend.dropped import Dropped
from fxgraft.runtime.released import Released


@dataclass(frozen=True)
class Options:
    """Holds the arguments of one `fg.compile`."""

    backend: Backend
    dynamic: bool | None = None
    dims: NamedDims | None = None
    reuse_layers: bool = True
    jobs: Jobs | None = None
    """Set if compiles are to run in the background."""
    released: Released = field(default_factory=Released)
    part: str = ""
    """The path of the submodule, where they are used for one."""
    dropped: Dropped | None = None

    def cache(self) -> Cache | None:
        return None if global_state.caches_are_disabled() else Cache.of(self.backend.cache)
