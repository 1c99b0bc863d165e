"""One op's entries in the dispatcher, with a short way to its kernel for calls that need no gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch._C import DispatchKey
from torch._library.utils import RegistrationHandle
from torch.autograd import forward_ad
from torch.library import Library
from torch.utils._pytree import tree_leaves

from fxgraft._torch.operators import OpOverload, OpOverloadPacket, find_packet

ANY_BACKEND = "CompositeExplicitAutograd"
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_AUTOCAST_KEYS |= {"hpu": "AutocastHPU", "privateuseone": "AutocastPrivateUse1"}
_LAYOUT_TAGS = ("needs_exact_strides", "needs_fixed_stride_order", "needs_contiguous_strides", "flexible_layout")

_bits = torch.DispatchKeySet.raw_repr
bump_versions: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version
parse_schema = torch._C.parse_schema
parse_key = torch._C._parse_dispatch_key
key_of_device = torch._C._dispatch_key_for_device
in_functional_transform = torch._C._are_functorch_transforms_active
autocast_off = torch._C._DisableAutocast


class Handlers(Protocol):
    """Handlers say what an op does at each level of the dispatcher, and get arguments as that passes them."""

    def runner(self, key: str) -> Callable[..., Any]:
        """Return the function that computes the op on the backend `key`."""

    def fake(self, *args: Any, **kwargs: Any) -> Any: ...

    def with_gradient(
        self, keyset: Any, below: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], has_tangent: bool
    ) -> Any:
        """Run a call that autograd must record, or follow in forward mode. `below` runs the op without autograd."""

    def run_body(self, in_place_of: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call that a transform follows through the op's body."""

    def with_autocast(self, dtype: torch.dtype, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call made under autocast, which is already switched off."""


class Registration:
    """A registration is an op in the dispatcher. Its behaviour can be swapped while its schema and tags stay."""

    def __init__(self, name: str, schema: str, tags: Sequence[torch.Tag], behaviour: Handlers) -> None:
        namespace, _, self._base = name.partition("::")
        self.name, self.schema, self.tags = name, schema, tuple(tags)
        self.alive = True
        self._behaviour = behaviour
        self._has_met_tangent = False
        """A captured graph enters forward mode in C++ alone, which shows only on the tensors. Capture itself shows."""
        self._keys: set[str] = set()
        self._runners: dict[str | int, Callable[..., Any]] = {}  # By a key's name, and by a key set's bits.
        self._short_ways: dict[int, Callable[..., Any]] = {}
        self._library = Library(namespace, "FRAGMENT")
        self._library.define(self._base + schema, tags=_with_default_tags(tags))
        self.overload = _find_overload(name)
        self.call: Callable[..., Any] = self.overload._op
        self._library.impl(self._base, self._any_backend_kernel(), ANY_BACKEND, with_keyset=True)
        self._library.impl(self._base, self._autograd_kernel(), "Autograd", with_keyset=True)
        for device, key in _AUTOCAST_KEYS.items():
            if parse_key(key) is not None:
                self._library.impl(self._base, functools.partial(self._autocast, device), key)
        if not _vmap_can_loop(self.overload._schema):  # A rule from `register_vmap` comes before this key's.
            self._library.impl(self._base, self._batched, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(name, self._fake, lib=self._library)

    def update(self, behaviour: Handlers) -> None:
        """Take up a new behaviour, or a change in the present one's kernels."""
        self._behaviour = behaviour
        self._runners.clear()
        self._short_ways.clear()

    def serve(self, key: str) -> None:
        """Give a backend its own entry, which a key outside `ANY_BACKEND` needs."""
        if key != ANY_BACKEND and key not in self._keys:
            self._keys.add(key)
            runners = self._runners

            def kernel(*args: Any, **kwargs: Any) -> Any:
                run = runners.get(key) or self._runner(key)
                return run(*args, **kwargs) if kwargs else run(*args)

            self._library.impl(self._base, kernel, key)

    def remove_with(self, library: Library) -> None:
        library._registration_handles.append(RegistrationHandle(self.remove))

    def remove(self) -> None:
        """Take the op out. Handles to it would point at freed memory, so they are made to look the name up."""
        if not self.alive:
            return
        self.alive = False
        name = self.name
        packet: Any = self.overload.overloadpacket
        self.overload._op = self.call = lambda *args, **kwargs: _find_overload(name)(*args, **kwargs)
        packet._op = lambda *args, **kwargs: _find_overload(name).overloadpacket(*args, **kwargs)
        self.overload._op_dk = lambda *args, **kwargs: _find_overload(name)._op_dk(*args, **kwargs)
        vars(self.overload).pop("_handle", None)
        self._library._destroy()
        packet_name, _, overload_name = name.partition(".")
        torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE.pop((packet_name, overload_name), None)

    def _fake(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._behaviour.fake(*args, **kwargs)

    def _batched(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._behaviour.run_body("batching rule", args, kwargs)

    def _runner(self, key: str) -> Callable[..., Any]:
        if key not in self._runners:
            self._runners[key] = self._behaviour.runner(key)
        return self._runners[key]

    def _any_backend_kernel(self) -> Callable[..., Any]:
        runners = self._runners

        def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = runners.get(_bits(keyset))
            if run is None:
                run = runners[_bits(keyset)] = self._runner(keyset.highestPriorityTypeId().name)
            return run(*args, **kwargs) if kwargs else run(*args)

        return kernel

    def _autocast(self, device: str, /, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device)
        with autocast_off():
            return self._behaviour.with_autocast(dtype, device, args, kwargs)

    def _below_autograd(self, keyset: Any) -> Callable[..., Any]:
        """Return what runs after autograd: the kernel itself, if the dispatcher has nothing else to do."""
        rest = keyset & torch._C._after_autograd_keyset
        key = rest.remove(DispatchKey.ADInplaceOrView).remove(DispatchKey.BackendSelect).highestPriorityTypeId()
        foreign = key.name not in self._keys and self.overload.has_kernel_for_dispatch_key(key)
        if key.name in ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1") and not foreign:
            return self._runner(key.name)

        def redispatch(*args: Any, **kwargs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(rest, *args, **kwargs)

        return redispatch

    def _autograd_kernel(self) -> Callable[..., Any]:
        # Every call outside inference mode passes through here, so each step counts.
        short_ways, bits = self._short_ways, _bits
        grad_enabled = torch.is_grad_enabled
        any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_requires_grad)

        def general(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            below = short_ways.get(bits(keyset)) or short_ways.setdefault(bits(keyset), self._below_autograd(keyset))
            dual = (forward_ad._current_level >= 0 or self._has_met_tangent) and _has_tangent((args, kwargs))
            self._has_met_tangent |= dual
            if dual or (grad_enabled() and any_requires_grad(*args, **kwargs)):
                return self._behaviour.with_gradient(keyset, below, args, kwargs, dual)
            return below(*args, **kwargs)

        def positional(keyset: Any, /, *args: Any) -> Any:
            below = short_ways.get(bits(keyset))
            may_be_dual = forward_ad._current_level >= 0 or self._has_met_tangent
            if below is None or may_be_dual or (grad_enabled() and any_requires_grad(*args)):
                return general(keyset, *args)
            return below(*args)

        return general if any(argument.kwarg_only for argument in self.overload._schema.arguments) else positional


def is_defined(name: str) -> bool:
    packet = find_packet(name.partition(".")[0])
    return isinstance(packet, OpOverloadPacket) and (name.partition(".")[2] or "default") in packet.overloads()


def _has_tangent(values: Any) -> bool:
    """Return whether forward-mode differentiation follows any tensor in `values`."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
    return any(forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors)  # Levels do not nest.


def is_parameter(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a module's parameter, or a view of one."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.layout == second.layout == torch.strided and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Turn autograd on and autocast off, also inside a kernel, where the dispatcher has switched autograd off."""
    with contextlib.ExitStack() as stack:
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(DispatchKey, key), False))
        stack.enter_context(autocast_off())
        stack.enter_context(torch.enable_grad())
        yield


def _any_requires_grad(*args: Any, **kwargs: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs)))


def _vmap_can_loop(schema: torch.FunctionSchema) -> bool:
    """Return whether torch's fallback for `vmap`, which calls the op once for each sample, takes this schema."""
    types = [str(argument.type) for argument in schema.arguments]
    gives_tensors = bool(schema.returns) and all(str(result.type) == "Tensor" for result in schema.returns)
    return gives_tensors and not schema.is_mutable and not any("List" in kind and "Tensor" in kind for kind in types)


def _find_overload(name: str) -> OpOverload:
    if not is_defined(name):
        raise RuntimeError(f"{name} is no longer registered: its library was destroyed")
    packet, _, overload = name.partition(".")
    return getattr(find_packet(packet), overload or "default")


def _with_default_tags(tags: Sequence[torch.Tag]) -> tuple[torch.Tag, ...]:
    """Add the default tags. Older Inductors feel free to restride the inputs of an op that has no layout tag."""
    added = [torch.Tag.pt2_compliant_tag]
    if not hasattr(torch.Tag, "needs_exact_strides") and not any(tag.name in _LAYOUT_TAGS for tag in tags):
        added.append(torch.Tag.needs_fixed_stride_order)
    return tuple(dict.fromkeys([*tags, *added]))
