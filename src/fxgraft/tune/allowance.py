"""Which weights kernel choice may keep a prepared copy of, within `Backend(prepare=)`."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxgraft._torch import fakes
from fxgraft.graph import effects
from fxgraft.ops import prepared_values
from fxgraft.ops.prepare import Preparation
from fxgraft.ops.write_watch import could_be_cheap
from fxgraft.passes.hoist import Recipe

_SHARE_OF_FREE_MEMORY = 0.25
_SAMPLE = 1024


class Spending(weakref.WeakSet[prepared_values.Holder]):
    """Holds the prepared inputs of one backend's graphs, which share its budget. A copy of it is empty."""

    def bytes_outside(self, addresses: Collection[int]) -> int:
        """Return the bytes of the weights that have a copy for kernel choice and lie at other addresses."""
        with prepared_values.lock:
            entries = {entry for holder in self for entry in list(holder.entries) if _is_tuned(entry)}
        pairs = (pair for entry in entries for pair in zip(entry.addresses, entry.sizes, strict=True))
        return sum(size for address, size in pairs if address not in addresses)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spending, ()


@dataclass(frozen=True)
class Allowance:
    """Holds the `positions` of the inputs that may be prepared. With `only`, no new kind of copy has room."""

    positions: Collection[int]
    only: Collection[Preparation] | None = None

    @staticmethod
    def of(
        option: bool | int, spending: Spending, graph: fx.Graph, weights: Mapping[fx.Node, torch.Tensor]
    ) -> Allowance:
        """Give the budget to a graph's weights in order. A copy is taken to be as large as its weight."""
        written, inputs = effects.written_roots(graph), enumerate(graph.find_nodes(op="placeholder"))
        able = {at: weights[node] for at, node in inputs if node in weights and node.users and node not in written}
        able = {at: weight for at, weight in able.items() if option and could_be_cheap(weight)}
        sizes = {fakes.storage_address(weight): weight.nbytes for weight in able.values()}
        entries = list(filter(_is_tuned, prepared_values.made_from(sizes)))
        made = [address for entry in entries for address in entry.addresses]
        spent = sum(sizes.get(address, 0) for address in made) + spending.bytes_outside(sizes)
        left = (int(_SHARE_OF_FREE_MEMORY * (_free_bytes() + spent)) if option is True else int(option)) - spent
        if made and sum(sizes.values()) > left:
            recipes: list[Recipe] = [entry.recipe for entry in entries]  # type: ignore[misc]
            known = {preparation for recipe in recipes for preparation in recipe.preparations}
            return Allowance({at for at, weight in able.items() if fakes.storage_address(weight) in made}, known)
        totals = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
        return Allowance({at for at, weight in able.items() if totals[fakes.storage_address(weight)] <= left})

    def admits(self, preparations: Collection[Preparation]) -> bool:
        return self.only is None or all(preparation in self.only for preparation in preparations)


def checked(option: object) -> bool | int:
    """Return the value of `Backend(prepare=)`, or raise if it is none."""
    if not isinstance(option, (int, float)) or not 0 <= option < float("inf"):
        raise ValueError(f"prepare must be True, False or a number of bytes, not {option!r}")
    return option if isinstance(option, bool) else int(option)


def are_widened(weights: Collection[torch.Tensor]) -> bool:
    """Return whether the float32 matrices seem to be bfloat16 ones that were widened on loading."""
    matrices = [weight for weight in weights if weight.dim() == 2 and weight.dtype == torch.float32]
    with fakes.real_tensors(), torch.no_grad():
        rows = [
            matrix[-1:, :_SAMPLE] for matrix in matrices[:: len(matrices) // 4 + 1] if matrix.untyped_storage().nbytes()
        ]
        return bool(rows) and all(torch.equal(row, row.bfloat16().float()) for row in rows)


def _is_tuned(entry: prepared_values.Entry) -> bool:
    return getattr(entry.recipe, "is_tuned", False)


def _free_bytes() -> int:
    """Return what Linux says is available, within the container's limit; 0 elsewhere."""
    files = "/proc/meminfo", "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat"
    system, limit, used = (path.read_text() if path.exists() else "" for path in map(Path, files))
    available = [int(found) * 1024 for found in re.findall(r"MemAvailable: *(\d+)", system)]
    if limit.strip().isdecimal():
        available.append(int(limit) - sum(map(int, re.findall(r"(?m)^(?:anon|shmem) (\d+)", used))))
    return max(min(available, default=0), 0)
