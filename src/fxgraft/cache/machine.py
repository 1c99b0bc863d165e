"""The hardware and versions that built code and measurements hold for."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

_CPU_FACTS = ("model name", "flags", "Features", "CPU part", "cache size")
_BUILD_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA")


def machine() -> str:
    """Return a text that differs wherever built code or a timing on the CPU may."""
    versions = sys.version, torch.__version__, torch.version.git_version, *platform.libc_ver()
    cpu = platform.machine(), _cpu(), torch.backends.cpu.get_cpu_capability()
    return " ".join(map(str, [*versions, *cpu, *map(os.environ.get, _BUILD_VARIABLES)]))


def place() -> list[Any]:
    """Return the rank and the device of this process, which Dynamo writes into the graph with no guard."""
    distributed = torch.distributed
    joined = distributed.is_available() and distributed.is_initialized()
    ranks = joined and (distributed.get_rank(), distributed.get_world_size())
    return [ranks, torch.cuda.is_available(), torch.cuda.is_initialized() and torch.cuda.current_device()]


def gpus() -> list[str]:
    """Return the GPUs' names if CUDA is in use. Asking would start it in a process that has no use for it."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [f"{torch.cuda.get_device_name(i)} {torch.cuda.get_device_capability(i)}" for i in range(count)]


@functools.cache
def own_version() -> str:
    """Return a digest of this package's files, which a version number would miss in a checkout."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".cpp"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return f"{platform.processor()} {platform.node()}"
    first = info.read_text().partition("\n\n")[0]
    return "\n".join(line for line in first.splitlines() if line.startswith(_CPU_FACTS))
