"""Freeing the weights that only prepared values stand for.

A released weight keeps its sizes, so guards hold and new graphs can be captured, but its storage is empty. Torch would
read past the end of that, so outside compiled calls the weight has a class that refuses all but questions about it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fxgraft._torch import fakes, storages
from fxgraft.ops import prepared_values
from fxgraft.ops.prepared_values import RELEASED
from fxgraft.runtime.program import Program

_QUESTIONS = {"size", "stride", "dim", "numel", "element_size", "is_floating_point", "is_complex", "untyped_storage"}
_QUESTIONS |= {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "requires_grad_", "grad", "is_leaf"}
_QUESTIONS |= {"is_cuda", "is_cpu", "is_meta", "nbytes", "itemsize", "__len__"}


class ReleasedWeight(nn.Parameter):
    """Stands for a parameter whose values are gone."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        if name not in _QUESTIONS:
            raise RuntimeError(f"{name} cannot be used: {RELEASED}")
        return torch.Tensor.__torch_function__(function, (), args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ReleasedWeight({list(self.shape)}, {self.dtype})"


class Released:
    """Holds the released weights of one compiled model."""

    def __init__(self) -> None:
        self.weights: list[nn.Parameter] = []
        self._entries: list[prepared_values.Entry] = []
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._lock, self._calls = threading.Lock(), 0

    def note(self, program: Program | None) -> None:
        """Note one of the model's programs."""
        self._programs.update([program] if program else [])

    def release(self, model: nn.Module) -> int:
        """Free each parameter that the programs have prepared, and that nothing else reads. Return the bytes."""
        programs = list(self._programs)
        read = {program.input_ids[at] for program in programs if program.input_ids for at in program.read}
        prepared = {entry for program in programs for entry in program.prepared.entries}
        weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
        tensors = [*weights, *(buffer for buffer in model.buffers() if buffer.layout == torch.strided)]
        freed = 0
        with prepared_values.lock, self._lock:
            for entry in prepared:  # A weight may have changed since the latest call.
                if (own := prepared_values.weights_of(entry, tensors)) is not None:
                    prepared_values.current(entry.recipe, own, entry.recipe.run)  # type: ignore[attr-defined]
            for weight in weights:
                address, storage = fakes.storage_address(weight), weight.untyped_storage()
                entries = prepared_values.made_from([address])
                if id(weight) in read or prepared.isdisjoint(entries) or not storage.resizable():
                    continue
                watches = [entry.watches[entry.addresses.index(address)] for entry in entries]  # type: ignore[index]
                if storages.has_other_holders(weight) or any(watch.changed(weight) for watch in watches):
                    continue
                for entry in entries:
                    entry.released.update(at for at, own in enumerate(entry.addresses) if own == address)
                    for at in entry.released:
                        entry.watches[at].forget()  # type: ignore[index]
                freed += storage.nbytes()
                storage.resize_(0)
                weight.__class__ = nn.Parameter if self._calls else ReleasedWeight
                self.weights.append(weight)
                self._entries += entries
            prepared_values.forget_shortcuts()
        return freed

    @contextmanager
    def as_parameters(self) -> Iterator[None]:
        """Give the weights their own class back while any compiled call runs."""
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._calls += change
            for weight in self.weights:
                weight.__class__ = nn.Parameter if self._calls else ReleasedWeight
