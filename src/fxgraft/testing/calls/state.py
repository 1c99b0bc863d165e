"""Keeping a program's inputs and state, so that every run starts from the same ones and none leaves a trace."""

from __future__ import annotations

import contextlib
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxgraft._torch import counters
from fxgraft.cache.source_files import is_installed
from fxgraft.testing.calls.reach import Globals, has_own_attributes, reach, slots_of
from fxgraft.testing.values import tensors
from fxgraft.testing.values.float64 import NARROW
from fxgraft.testing.values.randomness import RandomState


class State:
    """A state copies all that `roots` reach: tensors, attributes, containers, closures, globals and generators.

    The tensors' bytes are kept on the host, so that a model needs no more of its device than it does to run.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._bytes: dict[Any, tuple[Tensor, Tensor]] = {}
        self._kept: dict[int, _KeptTensor] = {}
        self._undo: list[Callable[[], object]] = [RandomState().restore]
        self.tensors: dict[str, Tensor] = {}
        self._modules: list[nn.Module] = []
        self._lent: set[int] = set()
        for path, value in reach(roots):
            if isinstance(value, nn.Module):
                self._modules.append(value)
            if isinstance(value, Tensor):
                self._keep_tensor(path, value)
            self._undo.extend(_undo_for(value))

    def restore(self) -> None:
        self._lent = set()
        for undo in self._undo:
            undo()
        for live, saved in self._bytes.values():
            if not tensors.same_bytes(live, saved):
                with torch.inference_mode(live.is_inference()):
                    live.copy_(saved)
        for kept in self._kept.values():
            kept.restore()

    def widen(self, parameters: bool) -> None:
        """Turn inputs and buffers into float64, until `restore`, and with `parameters` those of modules too.

        A module is lent other parameters, since a change of dtype would drop the hooks that DDP has on its own.
        """
        owned = [
            (module, name, own)
            for module in self._modules
            for name, own in module.named_parameters(recurse=False, remove_duplicate=False)
            if own.dtype in NARROW
        ]
        lent: dict[int, nn.Parameter] = {}
        for module, name, own in owned if parameters else ():
            if id(own) not in lent:
                lent[id(own)] = nn.Parameter(own.detach().double(), own.requires_grad)
            module.register_parameter(name, lent[id(own)])
        self._lent = {id(parameter) for parameter in lent.values()}
        wide: dict[Any, Tensor] = {}
        left = {id(own) for _, _, own in owned}
        for tensor in self.tensors.values():
            key = tensors.storage_key(tensor)
            if key is not None and tensor.dtype in NARROW and id(tensor) not in left:
                with torch.inference_mode(tensor.is_inference()):
                    if (key, tensor.dtype) not in wide:
                        wide[key, tensor.dtype] = tensors.whole(tensor, tensor.dtype).double()
                    tensor.data = tensors.laid_over(wide[key, tensor.dtype], tensor, torch.float64)

    def frozen(self, tensor: Tensor) -> Tensor:
        """Return a tensor's present value, safe from mutation. An unchanged tensor always gives the same object."""
        if id(tensor) in self._lent:
            return tensor.detach()
        kept, key = self._kept.get(id(tensor)), tensors.storage_key(tensor)
        if kept is not None and kept.has_its_layout():
            unchanged = kept.has_its_version() if key is None else tensors.same_bytes(*self._bytes[key])
            if unchanged:
                return kept.value
            if key is not None:
                return _on_host(tensor)  # Where `kept.value` is, with which it may be compared.
        return tensor.detach().clone()

    def _keep_tensor(self, path: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{path} has no shape yet: call the model once before checking it")
        key = tensors.storage_key(tensor)
        if key is not None and key not in self._bytes:
            self._bytes[key] = tensors.whole(tensor), _on_host(tensors.whole(tensor))
        value = tensor.detach().clone() if key is None else tensors.laid_over(self._bytes[key][1], tensor)
        self._kept[id(tensor)], self.tensors[path] = _KeptTensor(tensor, value), tensor


class _KeptTensor:
    """This keeps all of a tensor but the bytes in its storage."""

    def __init__(self, tensor: Tensor, value: Tensor) -> None:
        self.value = value
        self._tensor, self._data, self._layout = tensor, tensor.detach(), _layout(tensor)
        self._version, self._is_leaf = counters.version_of(tensor), tensor.is_leaf
        self._requires_grad, self._grad = tensor.requires_grad, tensor.grad if tensor.is_leaf else None

    def has_its_layout(self) -> bool:
        return _layout(self._tensor) == self._layout

    def has_its_version(self) -> bool:
        return counters.version_of(self._tensor) == self._version

    def restore(self) -> None:
        tensor = self._tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if not self.has_its_layout():
                tensor.data = self._data
            if not tensors.has_storage(tensor) and not self.has_its_version():
                tensor.copy_(self.value)
            counters.set_version(tensor, self._version)
        if self._is_leaf and not tensor.is_leaf and not counters.is_view(tensor):
            tensor.detach_()
        if self._is_leaf and tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._grad:
                tensor.grad = self._grad


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _layout(tensor: Tensor) -> Any:
    return (
        (tensors.storage_key(tensor), tensor.dtype, tensors.layout_of(tensor)) if tensors.has_storage(tensor) else None
    )


def _undo_for(value: Any) -> Iterator[Callable[[], object]]:
    """Yield the functions that put an object back as it is now."""
    if has_own_attributes(value):
        yield _undo_contents(vars(value))
    yield from (_undo_slot(value, slot) for slot in slots_of(value).values())
    if isinstance(value, (dict, list, set, deque)):
        yield _undo_contents(value)
    elif isinstance(value, Globals):
        yield partial(value.scope.update, {name: value.scope[name] for name in value.names})
    elif isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename):
        cells = [cell for cell in value.__closure__ or () if cell != CellType()]
        yield from (partial(setattr, cell, "cell_contents", cell.cell_contents) for cell in cells)
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, numpy.ndarray) and value.flags.writeable:
        yield partial(numpy.copyto, value, value.copy())


def _undo_slot(owner: Any, slot: Any) -> Callable[[], None]:
    def empty() -> None:
        with contextlib.suppress(AttributeError):
            slot.__delete__(owner)

    try:
        return partial(slot.__set__, owner, slot.__get__(owner))
    except AttributeError:
        return empty


def _undo_contents(container: Any) -> Callable[[], None]:
    def flat() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else list(container)

    saved = flat()

    def undo() -> None:
        now = flat()
        if len(now) == len(saved) and all(map(operator.is_, now, saved)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    return undo
