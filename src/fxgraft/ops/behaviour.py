"""What an op does at each level of the dispatcher: autocast, autograd, the shape rule and the kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxgraft._torch import autograd, dispatch, shape_rules
from fxgraft.cache.code_digest import code_digest
from fxgraft.cache.fingerprint import fingerprint
from fxgraft.errors import headline
from fxgraft.graph import rng
from fxgraft.ops.gradient import Gradient
from fxgraft.ops.kernels import Kernel, first_that_applies, key_of_call
from fxgraft.ops.schema import Schema, map_tensors, tensors_in

Formula = tuple[Callable[..., Any], Callable[..., Any] | None]
"""A `backward` and a `setup_context`, as `torch.library.register_autograd` takes them."""


@dataclass
class Behaviour:
    name: str
    schema: Schema
    reference: Callable[..., Any]
    shape_rule: Callable[..., Any] | None = None
    tags: Sequence[torch.Tag] = ()
    runs_anywhere: bool = True
    autocast: bool = False
    kernels: list[Kernel] = field(default_factory=list)
    pinned: Kernel | None = None
    was_traced: bool = False
    formula: Formula | None = field(default=None, init=False)
    call: Any = field(init=False, repr=False)
    backward: Callable[..., Any] = field(init=False, repr=False)

    def runner(self, key: str) -> Callable[..., Any]:
        schema = self.schema
        if key in ("Undefined", "BackendSelect"):  # No tensor tells the dispatcher the device.
            return lambda *args, **kwargs: self.runner(key_of_call(schema.values(args, kwargs)))(*args, **kwargs)
        order = [*([self.pinned] if self.pinned else []), *reversed(self.kernels)]
        otherwise = self.reference if self.runs_anywhere else self._refusal(key)
        run = schema.completing(first_that_applies([kernel for kernel in order if kernel.serves(key)], otherwise))
        return self._bumping_versions(run) if any(parameter.written for parameter in schema.parameters) else run

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        self.was_traced = True
        values = self.schema.values(args, kwargs)
        if torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in tensors_in(values)):
            Gradient(self.name, self.schema, self.reference).refuse_held_tensors()
        if self.shape_rule is not None:
            result = self.schema.call(self.shape_rule, values)
        else:
            result = self._body_on_fakes(values) if self.schema.results else None
        self._refuse_aliases(values, tensors_in(result))
        shape_rules.add_to_cache_key(lambda: self._describe(result))
        return result

    def with_gradient(
        self, keyset: Any, below: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], has_tangent: bool
    ) -> Any:
        if has_tangent or dispatch.in_functional_transform():
            return self.run_body("gradient in forward mode or under torch.func", args, kwargs)
        if self.formula is not None:
            return self._formula_kernel(keyset, *args, **kwargs)
        values = self.schema.values(args, kwargs)
        return Gradient(self.name, self.schema, self.reference).record(below, self.backward, values)

    def use_formula(self, formula: Formula) -> None:
        """Differentiate the op by a formula of the user's, in place of its reference."""
        self.formula, self._formula_kernel = formula, autograd.formula_kernel(self.call, *formula)

    def formula_digests(self) -> list[Any]:
        return [fingerprint(function) or code_digest(function) for function in self.formula or () if function]

    def run_body(self, in_place_of: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.shape_rule is not None or not self.runs_anywhere:
            raise NotImplementedError(
                f"{self.name} has no {in_place_of}: "
                "only an op whose body is plain PyTorch, with no fake= or device=, has one"
            )
        return self.schema.call(self.reference, self.schema.values(args, kwargs))

    def with_autocast(self, dtype: torch.dtype, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.autocast:
            return self.call(*args, **kwargs)

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.device.type == device
            return tensor.to(dtype) if eligible else tensor

        pairs = zip(self.schema.parameters, self.schema.values(args, kwargs), strict=True)
        return self.schema.call(
            self.call, [value if parameter.written else map_tensors(cast, value) for parameter, value in pairs]
        )

    def _bumping_versions(self, run: Callable[..., Any]) -> Callable[..., Any]:
        parameters = self.schema.parameters
        places = [index for index, parameter in enumerate(parameters) if parameter.written]
        plain = all(parameters[index].type == "Tensor" for index in places) and not parameters[-1].keyword_only
        pick = operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))
        bump = dispatch.bump_versions

        def general(*args: Any, **kwargs: Any) -> Any:
            bump(self.schema.written(self.schema.values(args, kwargs)))
            return run(*args, **kwargs)

        def positional(*args: Any) -> Any:
            bump(pick(args))
            return run(*args)

        return positional if plain else general

    def _refusal(self, key: str) -> Callable[..., Any]:
        def refuse(*args: Any, **kwargs: Any) -> Any:
            devices = ", ".join(dict.fromkeys(kernel.device for kernel in self.kernels))
            raise NotImplementedError(f"{self.name} has no kernel for this call on {key}; it has kernels for {devices}")

        return refuse

    def _body_on_fakes(self, values: list[Any]) -> Any:
        try:
            with rng.tracing_body(self.name):
                return shape_rules.run_body_as_shape_rule(
                    lambda: self.schema.call(self.reference, values), tensors_in(values)
                )
        except Exception as error:
            cause = headline(error)
            raise RuntimeError(
                f"The body of {self.name} failed on fake tensors ({cause}). If the arguments are right and it needs "
                "real data, give the op fake=, a function that returns empty tensors like its outputs"
            ) from error

    def _refuse_aliases(self, values: list[Any], outputs: list[torch.Tensor]) -> None:
        """Raise if an output is an alias, since a compiler takes each for new memory and may overwrite it."""
        named = [(repr(parameter.name), value) for parameter, value in zip(self.schema.parameters, values, strict=True)]
        for index, output in enumerate(outputs):
            for name, value in [*named, ("an earlier output", outputs[:index])]:
                if any(dispatch.shares_memory(output, tensor) for tensor in tensors_in(value)):
                    source = "body" if self.shape_rule is None else "fake"
                    raise RuntimeError(
                        f"Output {index} of the {source} of {self.name} aliases {name}; an op must return new "
                        "tensors, so clone it"
                    )

    def _describe(self, result: Any) -> str:
        layouts = map_tensors(lambda tensor: (tensor.dtype, tensor.device, tensor.shape, _strides(tensor)), result)
        return f"{self.name}{self.schema}{self.tags}{self.autocast}{layouts}{self.formula_digests()}"


def _strides(tensor: torch.Tensor) -> Any:
    return tensor.stride() if tensor.layout == torch.strided else tensor.layout
