"""Inductor's first look at the C++ compiler, taken in the background.

Once a process, Inductor builds a probe for each vector instruction set and precompiles its header. The probes run while
Dynamo captures. The header takes seconds if it is not cached, so it waits until kernels have been timed.
"""

import logging
import threading
from collections.abc import Callable

import torch

log = logging.getLogger(__name__)

_started: dict[Callable[[], object], threading.Thread] = {}


def prepare() -> None:
    """Start to probe the compiler."""
    if not torch.cuda.is_initialized():
        _once(_probe)


def precompile_header() -> None:
    """Wait for the probes, as is needed before Inductor is used, and start to build the header."""
    if _probe in _started:
        _started[_probe].join()
        _once(_precompile)


def wait() -> None:
    """Wait for all that has been started."""
    for thread in list(_started.values()):
        thread.join()


def _probe() -> None:
    from torch._inductor import config, cpu_vec_isa

    # With AVX-512, several sets share the slowest probe, which no compiler that can build torch's headers fails.
    # Each set still runs the probe of its own extension.
    trusted = config.cpp.vec_isa_ok is None and torch.backends.cpu.get_cpu_capability() == "AVX512"
    with config.patch({"cpp.vec_isa_ok": True} if trusted else {}):
        cpu_vec_isa.pick_vec_isa()


def _precompile() -> None:
    from torch._inductor import codecache

    codecache.CppPythonBindingsCodeCache.load_async("")


def _once(work: Callable[[], object]) -> None:
    from torch._inductor import codecache  # noqa: F401  Two threads that import Inductor can deadlock.

    def run() -> None:
        try:
            work()
        except Exception:
            log.debug("The C++ compiler could not be prepared; the first build will say why", exc_info=True)

    if work not in _started:
        (thread := threading.Thread(target=run, name="fxgraft toolchain")).start()
        _started[work] = thread
