"""`fg.op`, and the callable that it returns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.library import Library

from fxgraft._torch import custom_ops, dispatch, shape_rules
from fxgraft._torch.dispatch import Registration
from fxgraft._torch.operators import OpOverload
from fxgraft.cache.code_digest import code_digest
from fxgraft.cache.fingerprint import OWN_OPS, Unkeyable, fingerprint
from fxgraft.graph import rng
from fxgraft.ops.behaviour import Behaviour, Formula
from fxgraft.ops.gradient import Gradient
from fxgraft.ops.kernels import Kernel, backend_key, key_of_call
from fxgraft.ops.schema import Schema, infer_schema

Function = TypeVar("Function", bound=Callable[..., Any])

_ops: dict[str, Op] = OWN_OPS
_registrations: dict[str, Registration] = {}
_lock = threading.RLock()


class Op:
    """An `Op` is what `fg.op` returns. Calling it is calling its `overload`, the `OpOverload` named `name`.

    There is one `Op` for each name: registering the name again gives this object the new definition.

    Example:
        >>> @fg.op("demo::double")
        ... def double(x: torch.Tensor) -> torch.Tensor:
        ...     return x * 2
        >>> @double.kernel("cpu", when=lambda x: x.is_contiguous())
        ... def added(x):
        ...     return x + x
        >>> [kernel.name for kernel in double.applicable(torch.ones(2))]
        ['added']
    """

    __name__: str
    overload: OpOverload
    _behaviour: Behaviour

    def __init__(self, name: str) -> None:
        self.name = name
        self._twins: dict[Kernel, tuple[Registration, Behaviour]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._unspelled_defaults:
            kwargs = {name: value for at, name, value in self._unspelled_defaults if at >= len(args)} | kwargs
        if kwargs or is_dynamo_compiling():
            return self.overload(*args, **kwargs)
        return self._registration.call(*args)

    @property
    def reference(self) -> Callable[..., Any]:
        """Return the decorated function."""
        return self._behaviour.reference

    @property
    def fake(self) -> Callable[..., Any] | None:
        """Return the shape rule given as `fake=`; None where the body serves as one."""
        return self._behaviour.shape_rule

    @property
    def schema(self) -> Schema:
        return self._behaviour.schema

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Return the kernels in order of registration. With `device=`, the body is the first."""
        return tuple(self._behaviour.kernels)

    def kernel(
        self, device: str | torch.device, *, when: Callable[..., Any] | None = None, name: str | None = None
    ) -> Callable[[Function], Function]:
        """Return a decorator that registers a kernel. Of those that apply to a call, the latest runs.

        Args:
            device: A device type, such as `"cuda"`, or a dispatch key.
            when: Says whether the kernel takes a call. Like the kernel, it gets the op's arguments, defaults too.
            name: The kernel's name in reports. The default is the function's.
        """
        device = _device_name(device)

        def register(function: Function) -> Function:
            for role, given in (("a kernel", function), ("when=", when)):
                if given is not None:
                    _check_parameters(self.name, self.schema, role, given)
            with _lock:
                self._add(Kernel(name or self._kernel_name(function, device), device, when, function))
            return function

        return register

    def register_autograd(self, backward: Function, /, *, setup_context: Callable[..., Any] | None = None) -> Function:
        """Give the op a backward of its own, as `torch.library.register_autograd` does, and return `backward`.

        Args:
            backward: Takes `ctx` and a gradient for each output, and returns one for each positional parameter.
                It is traced under `torch.compile`, so a kernel that it calls must be an op too.
            setup_context: Takes `ctx`, `inputs` and `output`, and saves what `backward` needs. If the op has
                keyword-only parameters, it takes `keyword_only_inputs` too.

        Example:
            >>> @fg.op("demo::exp")
            ... def exp(x: torch.Tensor) -> torch.Tensor:
            ...     return x.exp()
            >>> def save(ctx, inputs, output):
            ...     ctx.save_for_backward(output)
            >>> _ = exp.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0], setup_context=save)
        """
        if not callable(backward) or not (setup_context is None or callable(setup_context)):
            raise TypeError(f"{self.name}: register_autograd takes functions, not {backward!r} and {setup_context!r}")
        for parameter in self.schema.parameters:
            if parameter.written or (parameter.keyword_only and "Tensor" in parameter.type):
                why = "it mutates" if parameter.written else "no gradient can be given for the keyword-only tensor"
                raise ValueError(f"{self.name} cannot have a backward of its own, as {why} {parameter.name!r}")
        with _lock:
            if self._behaviour.was_traced:
                shape_rules.drop_compiled_functions()
            for behaviour in [self._behaviour, *(behaviour for _, behaviour in self._twins.values())]:
                behaviour.use_formula((backward, setup_context))
        return backward

    @property
    def formula(self) -> Formula | None:
        """Return the two functions that `register_autograd` was given; None where the body is differentiated."""
        return self._behaviour.formula

    def applicable(self, /, *args: Any, **kwargs: Any) -> list[Kernel]:
        """Return the kernels that may run a call with these arguments, latest first."""
        bound = inspect.signature(self).bind(*args, **kwargs)
        values = self.schema.values((), bound.arguments)
        key = key_of_call(values)
        serving = [kernel for kernel in reversed(self.kernels) if kernel.serves(key)]
        return [kernel for kernel in serving if kernel.when is None or self.schema.call(kernel.when, values)]

    def has_reference_for(self, values: Sequence[Any]) -> bool:
        """Return whether the body can run on these arguments. With `device=`, it runs on that device alone."""
        return self._behaviour.runs_anywhere or self.kernels[0].serves(key_of_call(values))

    def pinned(self, kernel: Kernel) -> OpOverload:
        """Return a twin op that runs `kernel` wherever its `when` holds, and this op's usual choice elsewhere."""
        if kernel not in self.kernels:
            raise ValueError(f"{kernel.name} is not a kernel of {self.name}")
        with _lock:
            if kernel not in self._twins:
                name = _twin_name("pinned", f"{self.name}__{self.kernels.index(kernel)}")
                behaviour = dataclasses.replace(self._behaviour, pinned=kernel)
                behaviour.backward = self._behaviour.backward
                self._twins[kernel] = _register(name, behaviour), behaviour
                if self.formula is not None:
                    behaviour.use_formula(self.formula)
            return self._twins[kernel][0].overload

    @property
    def is_registered(self) -> bool:
        """Return whether the op is still in the dispatcher, as it is until its library is destroyed."""
        return self._registration.alive

    def traced_parts(self) -> list[Any]:
        """Return all that compiled code depends on. With `fake=` the body is no part of it, and may be opaque."""
        ours = ("Autocast", "FuncTorchBatchedDecomposition")
        if not all(key.startswith(ours) for key in custom_ops.traced_keys(self.overload)):
            raise Unkeyable(f"{self.name} has a rule that torch does not show")
        body = self.reference if self.fake is None else fingerprint(self.reference) or code_digest(self.reference)
        return [self._behaviour.autocast, self.fake, body, self._behaviour.formula_digests()]

    def __repr__(self) -> str:
        return f"<op {self.name}{self.schema}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (self.name,)

    def _define(self, behaviour: Behaviour, library: Library | None) -> None:
        if hasattr(self, "_behaviour") and self._behaviour.was_traced:
            shape_rules.drop_compiled_functions()
        rng.forget(self.name)
        for twin, _ in self._twins.values():
            twin.remove()
        self._twins = {}
        self._behaviour, self._library = behaviour, library
        self._registration = _register(self.name, behaviour)
        self.overload = self._registration.overload
        self._unspelled_defaults = behaviour.schema.unspelled_defaults()
        if library is not None:
            self._registration.remove_with(library)

        gradient = Gradient(self.name, behaviour.schema, behaviour.reference)
        name = _twin_name("backward", self.name)
        backward = Behaviour(name, gradient.backward_schema, gradient.backward, gradient.backward_fake)
        behaviour.backward = _register(name, backward).overload

        functools.update_wrapper(self, behaviour.reference, updated=())
        if not getattr(behaviour.reference, "__name__", "").strip("_").isidentifier():
            self.__name__ = self.__qualname__ = self.name.partition("::")[2]

    def _add(self, kernel: Kernel) -> None:
        self._behaviour.kernels.append(kernel)
        for registration, behaviour in [(self._registration, self._behaviour), *self._twins.values()]:
            registration.serve(kernel.key)
            registration.update(behaviour)

    def _kernel_name(self, function: Callable[..., Any], device: str) -> str:
        name = getattr(function, "__name__", "_")
        unique = name.strip("_").isidentifier() and all(kernel.name != name for kernel in self.kernels)
        return name if unique else f"{device}_{len(self.kernels)}"


def op(
    name: str,
    *,
    mutates: str | Iterable[str] = (),
    fake: Callable[..., Any] | None = None,
    device: str | torch.device | None = None,
    tags: torch.Tag | Iterable[torch.Tag] = (),
    library: Library | None = None,
    autocast: bool = False,
) -> Callable[[Callable[..., Any]], Op]:
    """Return a decorator that registers an annotated function as the op `namespace::name`.

    Args:
        name: `namespace::name`, or a bare name in `library`'s namespace.
        mutates: The parameters whose tensors the op writes.
        fake: The shape rule, for a body that cannot run on fake tensors.
        device: Makes the body a kernel for this device type or dispatch key alone.
        tags: The op's `torch.Tag`s.
        library: Destroying it removes the op.
        autocast: Under autocast, cast floating arguments to its dtype first, as `matmul` does.

    Example:
        >>> @fg.op("demo::scale_", mutates="x")
        ... def scale_(x: torch.Tensor, factor: float = 2.0) -> None:
        ...     x.mul_(factor)
        >>> scale_(torch.ones(2))
    """
    qualified = _qualified(name, library)
    device = None if device is None else _device_name(device)
    all_tags = (tags,) if isinstance(tags, torch.Tag) else tuple(tags)
    if not all(isinstance(tag, torch.Tag) for tag in all_tags):
        raise TypeError(f"{qualified}: tags must be torch.Tag values, not {tags!r}")

    def register(function: Callable[..., Any]) -> Op:
        schema = infer_schema(qualified, function, mutates)
        if fake is not None:
            _check_parameters(qualified, schema, "fake=", fake)
        with _lock:
            if dispatch.is_defined(qualified) and lookup(qualified) is None:
                raise ValueError(f"{qualified} already exists, and was not made by fg.op, so it cannot be replaced")
            result = _ops.get(qualified) or Op(qualified)
            result._define(Behaviour(qualified, schema, function, fake, all_tags, device is None, autocast), library)
            _ops[qualified] = result
            if device is not None:
                result.kernel(device)(function)
        return result

    return register


def lookup(overload: object) -> Op | None:
    """Return the `Op` behind an overload or its name, if `fg.op` made it."""
    name = overload.name() if isinstance(overload, OpOverload) else overload
    found = _ops.get(name) if isinstance(name, str) else None
    return found if found is not None and found.is_registered else None


def _by_name(name: str) -> Op:
    found = lookup(name)
    if found is None:
        raise LookupError(f"{name} is not registered: import the module that defines it first")
    return found


def _register(name: str, behaviour: Behaviour) -> Registration:
    """Register an op. With its schema and tags unchanged, the dispatcher's entry stays, and so do handles to it."""
    schema, present = str(behaviour.schema), _registrations.get(name)
    if present is not None and present.alive and (present.schema, present.tags) == (schema, behaviour.tags):
        present.update(behaviour)
    else:
        if present is not None:
            present.remove()
        present = _registrations[name] = Registration(name, schema, behaviour.tags, behaviour)
    behaviour.call = present.overload
    for kernel in behaviour.kernels:
        present.serve(kernel.key)
    return present


def _twin_name(role: str, name: str) -> str:
    return f"fxgraft_{role}::{name.replace('::', '__').replace('.', '__')}"


def _qualified(name: object, library: Library | None) -> str:
    if not isinstance(name, str):
        raise TypeError('fg.op needs a name: write @fg.op("namespace::name")')
    if "::" not in name and library is not None:
        name = f"{library.ns}::{name}"
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*(\.[A-Za-z_]\w*)?", name, re.ASCII):
        raise ValueError(f"{name!r} is no op name: write 'namespace::name', or a bare name with library=")
    if library is not None and name.partition("::")[0] != library.ns:
        raise ValueError(f"{name} is outside the namespace of its library, {library.ns!r}")
    return name.removesuffix(".default")


def _device_name(device: object) -> str:
    name = device.type if isinstance(device, torch.device) else device
    if not isinstance(name, str):
        raise TypeError(f"A kernel needs a device, such as 'cpu' or 'cuda', not {device!r}")
    backend_key(name)
    return name


def _check_parameters(name: str, schema: Schema, role: str, function: Callable[..., Any]) -> None:
    if not callable(function):
        raise TypeError(f"{name}: {role} must be a function, not {function!r}")
    try:
        signature = inspect.signature(function)
    except ValueError:  # A function from an extension may have none.
        return
    try:
        schema.call(signature.bind, [None] * len(schema.parameters))
    except TypeError as error:
        expected = ", ".join(parameter.name for parameter in schema.parameters)
        raise TypeError(f"{name}: {role} must take the op's parameters ({expected}): {error}") from None
