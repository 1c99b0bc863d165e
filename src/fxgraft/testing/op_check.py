"""Whether an op keeps its promises: kernels like the reference, a true shape rule, and only the declared writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch.shape_rules import run_on_fakes
from fxgraft.errors import headline
from fxgraft.ops import Kernel, Op, lookup
from fxgraft.ops.gradient import can_need_gradient
from fxgraft.ops.kernels import key_of_call
from fxgraft.ops.schema import map_tensors, tensors_in
from fxgraft.report.verdict import Verdict
from fxgraft.testing.trials.audit import Fault, stress, unlike_fake
from fxgraft.testing.values.float64 import Widened, if_possible, widen
from fxgraft.testing.values.randomness import seeded
from fxgraft.testing.values.tensors import aliases, copies, layout_of, same_bytes, storage_key, whole
from fxgraft.testing.values.tolerance import Tolerance
from fxgraft.testing.values.uninitialized import Uninitialized

_PYTHON_TYPES: dict[str, Any] = {"SymInt": int, "float": (int, float), "bool": bool, "Scalar": (int, float, complex)}


def check_op(op: Op, *examples: tuple[Any, ...], rtol: float | None = None, atol: float | None = None) -> Verdict:
    """Run an op's body, its shape rule and each kernel that applies on copies of each example, and return a `Verdict`.

    Args:
        op: An op made by `fg.op`.
        examples: Tuples of arguments in the order of the op's parameters, keyword-only ones too.
        rtol, atol: As in `torch.allclose`. With neither, the tolerance comes from the body's own error.

    Example:
        >>> @fg.op("demo::double")
        ... def double(x: torch.Tensor) -> torch.Tensor:
        ...     return x * 2
        >>> fg.check_op(double, (torch.randn(4),), (torch.randn(2, 3).T,)).assert_ok()
    """
    found = op if isinstance(op, Op) else lookup(getattr(op, "default", op))
    if found is None:
        raise TypeError(f"check_op takes an op made by fg.op, not {op!r}")
    if not examples:
        return Verdict([f"{found.name} was not checked: there is no example."])
    check = _Check(found, Tolerance(rtol, atol))
    failures = []
    for number, example in enumerate(examples, 1):
        values = _values(found, example)
        faults = list(check.example(values))
        faults = faults or [f"{who} {fault.sentence}" for who, fault in stress_kernels(found, values, check.tolerance)]
        failures += [f"{found.name}, example {number}: {fault.rstrip('.')}." for fault in faults]
    return Verdict(failures or [f"{found.name}: {gap}." for gap in check.unseen()])


def stress_kernels(op: Op, values: list[Any], tolerance: Tolerance) -> Iterator[tuple[str, Fault]]:
    """Yield each kernel that applies to these arguments and has a fault that one call does not show, with the fault."""

    def effects(function: Callable[..., Any], arguments: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(op.schema.parameters, arguments, strict=True)
        given = [copies([value])[0] if parameter.written else value for parameter, value in pairs]
        return _effects(op, _run(op, function, given))

    for kernel in op.schema.call(op.applicable, values):
        if kernel.function is not op.reference and op.has_reference_for(values):
            runs = functools.partial(effects, kernel.function), functools.partial(effects, op.reference)
            if fault := stress(*runs, values, tolerance):
                yield f"kernel {kernel.name}", fault


@dataclass
class _Run:
    """A run holds the result of one call, and its arguments afterwards."""

    result: Any
    values: list[Any]


@dataclass
class _Check:
    op: Op
    tolerance: Tolerance
    keys: set[str] = field(default_factory=set)
    kernels_run: set[Kernel] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)

    def example(self, values: list[Any]) -> Iterator[str]:
        op, key = self.op, key_of_call(values)
        self.keys.add(key)
        try:
            kernels = op.schema.call(op.applicable, copies(values))
        except Exception as error:
            yield f"a kernel's when= raised {headline(error)}"
            return
        self.kernels_run.update(kernels)
        functions = {
            f"kernel {kernel.name}": kernel.function for kernel in kernels if kernel.function is not op.reference
        }
        if op.has_reference_for(values):
            functions = {"the body": op.reference, **functions}
        if not functions:
            yield f"no kernel takes it on {key}"

        runs: dict[str, _Run] = {}
        for who, function in functions.items():
            try:
                run = _run(op, function, copies(values))
            except Exception as error:
                yield f"{who} raised {headline(error)}"
                continue
            if fault := self._result_against_schema(run.result):
                yield f"{who} {fault}"
                continue
            runs[who] = run
            faults = *self._mutations(values, run), *self._aliases(run, _run(op, function, copies(values)))
            yield from (f"{who} {fault}" for fault in faults)
        if "the body" in runs:
            for who, run in list(runs.items())[1:]:
                yield from (f"{who} {fault}" for fault in self._differences(values, run, runs["the body"]))
        yield from self._shape_rule(values, runs)
        if op.formula is not None and "the body" in runs:
            yield from self._backward(values)

    def unseen(self) -> Iterator[str]:
        for kernel in self.op.kernels:
            if kernel not in self.kernels_run and any(map(kernel.serves, self.keys)):
                yield f"kernel {kernel.name} was not checked, since its when= holds for no example"
        for parameter in self.op.schema.parameters:
            if parameter.written and parameter.name not in self.changed:
                yield f"mutates names {parameter.name!r}, but no example saw it change; the write may be lost"

    def _named(self, values: list[Any]) -> Iterator[tuple[str, bool, Tensor]]:
        """Yield each tensor argument's name, whether the op may mutate it, and the tensor."""
        for parameter, value in zip(self.op.schema.parameters, values, strict=True):
            for tensor in tensors_in(value):
                yield parameter.name, parameter.written, tensor

    def _result_against_schema(self, result: Any) -> str | None:
        kinds = self.op.schema.results
        if not kinds:
            fits = result is None
        else:
            parts = result if len(kinds) > 1 else [result]
            fits = isinstance(parts, (tuple, list)) and len(parts) == len(kinds) and all(map(_is_a, parts, kinds))
        shown = map_tensors(lambda _: "Tensor", result)
        return None if fits else f"returns {shown}, but the schema says ({', '.join(kinds)})".replace("'", "")

    def _mutations(self, values: list[Any], run: _Run) -> Iterator[str]:
        """Yield each undeclared mutation. Whole storages are compared, so one beside a tensor's elements shows."""
        arguments = [(*old, new) for old, (_, _, new) in zip(self._named(values), self._named(run.values), strict=True)]
        if resized := [name for name, _, old, new in arguments if layout_of(old) != layout_of(new)]:
            yield f"changes the shape or strides of {resized[0]!r}"
            return
        self.changed.update(name for name, _, old, new in arguments if not _identical(old, new))
        undone = [tensor for _, _, tensor in self._named(copies(run.values))]
        for (_, written, old, _), tensor in zip(arguments, undone, strict=True):
            if written:
                tensor.copy_(old.detach())
        pairs = [(name, old, tensor) for (name, _, old, _), tensor in zip(arguments, undone, strict=True)]
        if names := [name for name, old, tensor in pairs if not _identical(old, tensor)]:
            yield f"writes {', '.join(map(repr, dict.fromkeys(names)))}, which mutates does not name"
        elif names := [name for name, old, new in pairs if storage_key(old) and not same_bytes(whole(old), whole(new))]:
            yield f"writes memory outside the elements of {names[0]!r}; it may ignore strides"

    def _aliases(self, run: _Run, again: _Run) -> Iterator[str]:
        outputs, arguments = _leaves(run.result), [(repr(name), tensor) for name, _, tensor in self._named(run.values)]
        for path, owner in aliases([*arguments, *outputs.items()]).items():
            if path in outputs:
                yield f"returns as {path} an alias of {owner}; an op must return new tensors"
        if set(map(storage_key, outputs.values())) & set(map(storage_key, tensors_in(again.result))) - {None}:
            yield "returns the same memory from two calls; an op must return new tensors"

    def _differences(self, values: list[Any], run: _Run, reference: _Run) -> Iterator[str]:
        @functools.cache
        def precise() -> dict[str, Any]:
            with if_possible(), Widened():
                return _effects(self.op, _run(self.op, self.op.reference, copies(map_tensors(widen, values))))
            return {}

        actual, expected, before = (_effects(self.op, call) for call in (run, reference, _Run(None, values)))
        defined = Uninitialized(
            lambda: _effects(self.op, _run(self.op, self.op.reference, copies(values))), self.tolerance
        )
        if actual.keys() != expected.keys():
            yield f"gives {', '.join(actual)}, but the body gives {', '.join(expected)}"
            return
        for path, want in expected.items():
            measure = defined.judge(path, path, actual[path], want, lambda: precise().get(path))  # noqa: B023
            if measure.fault and path in before and _identical(before[path], actual[path]):
                yield f"loses the write to {path}: the body changes it, and the kernel does not"
            elif measure.fault:
                yield f"differs from the body: {measure}"

    def _backward(self, values: list[Any]) -> Iterator[str]:
        """Hold the op's own backward against autograd on the body, output by output."""
        op, paths = self.op, _leaves(_run(self.op, self.op.reference, copies(values)).result)
        for number, path in enumerate(path for path, output in paths.items() if can_need_gradient(output)):
            try:
                actual = _gradients(op, op.overload, values, path)
            except Exception as error:
                yield f"its backward raised {headline(error)}"
                return
            expected: dict[str, Tensor] = {}
            with if_possible():  # A body that autograd cannot follow is why an op has a backward.
                expected = _gradients(op, op.reference, values, path)
            if number and not any(gradient.any() for gradient in actual.values()):
                continue  # It is only there to be saved, as a norm's deviation is.

            @functools.cache
            def precise(path: str = path) -> dict[str, Tensor]:
                with if_possible(), Widened():
                    return _gradients(op, op.reference, map_tensors(widen, values), path)
                return {}

            for name, want in expected.items():
                got = actual.get(name, torch.zeros_like(want))
                measure = self.tolerance.judge(f"the gradient of {name}", got, want, lambda: precise().get(name))  # noqa: B023
                if measure.fault:
                    yield f"its backward differs from the body's for {path}: {measure}"

    def _shape_rule(self, values: list[Any], runs: dict[str, _Run]) -> Iterator[str]:
        if not runs:
            return
        op, real = self.op, copies(values)
        try:
            fakes = _leaves(run_on_fakes(lambda to_fake: op.schema.call(op.overload, map_tensors(to_fake, real))))
        except Exception as error:
            yield f"the fake raised {headline(error)}"
            return
        for who, run in runs.items():
            outputs = _leaves(run.result)
            if outputs.keys() != fakes.keys():
                yield f"the fake gives {', '.join(fakes) or 'None'}, but {who} gives {', '.join(outputs) or 'None'}"
                continue
            for path, output in outputs.items():
                if isinstance(output, Tensor) and (fault := unlike_fake(output, fakes[path])):
                    name, real_value, promised = fault
                    yield f"the fake gives {path} the {name} {promised}, but {who} gives it {real_value}"


def _run(op: Op, function: Callable[..., Any], values: list[Any]) -> _Run:
    with torch.no_grad(), seeded(0):
        return _Run(op.schema.call(function, values), values)


def _gradients(op: Op, function: Callable[..., Any], values: list[Any], path: str) -> dict[str, Tensor]:
    """Return by path the gradients that the arguments get from a random tangent of one output."""
    given = map_tensors(lambda tensor: tensor.detach().requires_grad_(can_need_gradient(tensor)), copies(values))
    named = (_leaves(value, parameter.name) for parameter, value in zip(op.schema.parameters, given, strict=True))
    wanted = {name: leaf for leaves in named for name, leaf in leaves.items() if can_need_gradient(leaf)}
    with torch.enable_grad(), seeded(0):
        output = _leaves(op.schema.call(function, given))[path]
        if not output.requires_grad:
            return {}
        tangent = (torch.randint(1, 33, output.shape, device="cpu") / 16).to(output)
        found = torch.autograd.grad(output, list(wanted.values()), tangent, allow_unused=True)
    return {name: gradient for name, gradient in zip(wanted, found, strict=True) if gradient is not None}


def _effects(op: Op, run: _Run) -> dict[str, Any]:
    """Return the outputs and written arguments, by path."""
    effects = _leaves(run.result)
    for parameter, value in zip(op.schema.parameters, run.values, strict=True):
        if parameter.written:
            effects |= _leaves(value, parameter.name)
    return effects


def _values(op: Op, example: Any) -> list[Any]:
    if not isinstance(example, tuple):
        raise TypeError(f"An example is a tuple of arguments, such as (x,), not a {type(example).__name__}")
    parameters = op.schema.parameters
    values = op.schema.values(example, {})
    if len(example) > len(parameters) or any(value is inspect.Parameter.empty for value in values):
        names = ", ".join(parameter.name for parameter in parameters)
        raise TypeError(f"{op.name} takes ({names}), but an example has {len(example)} arguments")
    return values


def _is_a(value: Any, kind: str) -> bool:
    if kind == "Tensor[]":
        return isinstance(value, (list, tuple)) and all(isinstance(item, Tensor) for item in value)
    return isinstance(value, _PYTHON_TYPES.get(kind, Tensor)) or (value is None and kind.endswith("?"))


def _leaves(value: Any, path: str = "output") -> dict[str, Any]:
    if isinstance(value, (list, tuple)):
        return {at: leaf for index, item in enumerate(value) for at, leaf in _leaves(item, f"{path}[{index}]").items()}
    return {} if value is None else {path: value}


def _identical(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.is_meta:
        return first.shape == second.shape
    plain = (tensor.detach().to_dense().resolve_conj() for tensor in (first, second))
    return same_bytes(*(whole(tensor.clone(memory_format=torch.contiguous_format)) for tensor in plain))
