"""Inductor's first look at the C++ compiler, taken in the background while Dynamo captures.

Inductor builds a probe for each vector instruction set and precompiles its header, once a process, and waits for both.
"""

import logging
import threading

import torch

log = logging.getLogger(__name__)

_started: list[threading.Thread] = []


def prepare() -> None:
    """Start to probe the compiler in the background. Only the first call counts."""
    if _started or torch.cuda.is_initialized():
        return
    from torch._inductor import codecache, config, cpu_vec_isa

    # With AVX-512, several sets share the slowest probe, which no compiler that can build torch's headers fails.
    # Each set still runs the probe of its own extension.
    trusted = config.cpp.vec_isa_ok is None and torch.backends.cpu.get_cpu_capability() == "AVX512"

    def probe() -> None:
        try:
            with config.patch({"cpp.vec_isa_ok": True} if trusted else {}):
                cpu_vec_isa.pick_vec_isa()
            codecache.CppPythonBindingsCodeCache.load_async("")  # Builds the header alone.
        except Exception:
            log.debug("The C++ compiler could not be prepared; the first build will say why", exc_info=True)

    _started.append(threading.Thread(target=probe, name="fxgraft toolchain"))
    _started[0].start()


def wait() -> None:
    """Wait for the probe and the header, as is needed before Inductor is used or a kernel is timed."""
    for thread in _started:
        thread.join()
