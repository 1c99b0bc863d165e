"""Gradients of an op that has no backward of its own: its kernel runs, and its reference is differentiated.

The backward is an op of its own, so the reference runs on real values under `torch.compile` too, and a missing
gradient raises when it is asked for, not when the forward is compiled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import autograd, dispatch
from fxgraft.ops.comparing import same_elements
from fxgraft.ops.schema import Parameter, Schema, map_tensors, tensors_in


@torch.library.custom_op("fxgraft_backward::snapshot", mutates_args=())
def _snapshot(tensor: Tensor) -> Tensor:
    """Clone in a way that a compiler keeps: it would drop `clone`, and save a tensor that is then mutated."""
    return tensor.clone()


_snapshot.register_fake(torch.empty_like)
_snapshot.register_autograd(lambda ctx, grad: grad)


class Gradient:
    """This differentiates one op, whose results are its output tensors and then the new values of those it mutates."""

    def __init__(self, name: str, schema: Schema, reference: Callable[..., Any]) -> None:
        self.name, self.schema, self.reference = name, schema, reference

    @property
    def backward_schema(self) -> Schema:
        fields: Any = {"default": inspect.Parameter.empty, "keyword_only": False, "written": False, "sequence": None}
        leading = (Parameter("grads_", "Tensor?[]", **fields), Parameter("needed_", "bool[]", **fields))
        return Schema(
            (*leading, *(dataclasses.replace(parameter, **fields) for parameter in self.schema.parameters)),
            ("Tensor[]",),
        )

    def record(self, forward: Callable[..., Any], backward: Callable[..., Any], values: list[Any]) -> Any:
        """Run `forward`, and have autograd call the op `backward` for its gradient."""
        written = self.schema.written(values)
        call = _Call(self, forward, backward, values)
        results = _Recorded.apply(call, *tensors_in(self._with_written_copied(values, _snapshot)))
        outputs, new_values = results[: len(results) - len(written)], results[len(results) - len(written) :]
        for tensor, new in zip(written, new_values, strict=True):
            if new.requires_grad:
                tensor.copy_(new)  # The value is there already; this gives the tensor its history.
        result, call.result = call.result, None
        return _with_tensors(result, outputs)

    def backward(self, grads: Sequence[Tensor | None], needed: Sequence[bool], *values: Any) -> list[Tensor]:
        """Compute the gradients, as the kernel of the backward op."""
        with dispatch.recording_gradients():
            inputs = [
                tensor.detach().requires_grad_(need) for tensor, need in zip(tensors_in(values), needed, strict=True)
            ]
            found = self.differentiate(grads, needed, _with_tensors(values, inputs), create_graph=False)
        fresh: list[Tensor] = []
        for grad in found:
            shared = any(dispatch.shares_memory(grad, other) for other in (*tensors_in((grads, values)), *fresh))
            keep = grad.is_contiguous() and grad.storage_offset() == 0 and not shared
            fresh.append(grad if keep else grad.clone(memory_format=torch.contiguous_format))
        return fresh

    @staticmethod
    def backward_fake(grads: Sequence[Tensor | None], needed: Sequence[bool], *values: Any) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors_in(values), needed, strict=True) if need]

    def differentiate(
        self, grads: Sequence[Tensor | None], needed: Sequence[bool], values: Sequence[Any], create_graph: bool
    ) -> list[Tensor]:
        """Return the gradients of the `needed` tensors among `values`."""
        wanted = [tensor for tensor, need in zip(tensors_in(values), needed, strict=True) if need]
        results = self._results(values)
        pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
        if any(not result.requires_grad and grad.any() for result, grad in pairs) and (
            not any(result.requires_grad for result in results) or self._hides_a_use(wanted, values, results)
        ):
            raise self._error("its reference gives a result that autograd did not record")
        pairs = [(result, grad) for result, grad in pairs if result.requires_grad]
        outputs, seeds = [result for result, _ in pairs], [grad for _, grad in pairs]
        reached = reached_from(results, wanted)
        if reached - {id(tensor) for tensor in wanted}:
            raise self._error("its reference uses a tensor that requires a gradient but is not an argument")
        if self._hides_a_use([tensor for tensor in wanted if id(tensor) not in reached], values, results):
            raise self._error("its reference uses an argument in a way that autograd did not record")
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if outputs:
            found = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True, create_graph=create_graph)
        return [torch.zeros_like(tensor) if grad is None else grad for tensor, grad in zip(wanted, found, strict=True)]

    def refuse_held_tensors(self) -> None:
        """Raise if the body holds a tensor that needs a gradient, which eager would give but a compiled call not."""
        named: dict[str, Any] = {}
        with contextlib.suppress(TypeError, ValueError):  # It is no function, or one of its cells is empty.
            variables = inspect.getclosurevars(self.reference)
            named = {**variables.globals, **variables.nonlocals}
        for name, value in named.items():
            held = value.parameters() if isinstance(value, torch.nn.Module) else [value]
            if any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in held):
                raise self._error(f"its reference uses {name}, which requires a gradient but is not an argument")

    def _with_written_copied(self, values: Sequence[Any], copy: Callable[[Tensor], Tensor]) -> list[Any]:
        pairs = zip(self.schema.parameters, values, strict=True)
        return [map_tensors(copy, value) if parameter.written else value for parameter, value in pairs]

    def _results(self, values: Sequence[Any]) -> list[Tensor]:
        copies = self._with_written_copied(values, torch.clone)
        old, new = self.schema.written(values), self.schema.written(copies)
        histories = [tensor.grad_fn for tensor in new]
        state = _random_state(values)
        try:
            outputs = tensors_in(self.schema.call(self.reference, copies))
        except Exception as error:
            raise self._error(f"its reference does not run under autograd ({error})") from error
        if not all(map(torch.equal, state, _random_state(values))):
            raise self._error("its reference draws random numbers, so running it again gives another result")
        for before, after, earlier in zip(old, new, histories, strict=True):
            if after.requires_grad and after.grad_fn is earlier and not _same(before, after):
                raise self._error("its reference writes an argument in a way that autograd did not record")
        return [*outputs, *new]

    def _hides_a_use(self, suspects: Sequence[Tensor], values: Sequence[Any], results: Sequence[Tensor]) -> bool:
        """Return whether the results depend on tensors that autograd gives no gradient; an unused one gets zero."""
        if not suspects:
            return False
        ids = {id(tensor) for tensor in suspects}
        with torch.no_grad():
            moved = self._results(
                map_tensors(lambda tensor: tensor * 1.5 + 0.25 if id(tensor) in ids else tensor, values)
            )
        return not all(map(_same, results, moved))

    def _error(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name} has no gradient: {reason}. Call it under torch.no_grad(), or detach its inputs"
        )


@dataclasses.dataclass
class _Call:
    gradient: Gradient
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    values: Any
    result: Any = None


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        schema = call.gradient.schema
        result = schema.call(call.forward, call.values)
        results = (*tensors_in(result), *(tensor.clone() for tensor in schema.written(call.values)))
        call.result, call.values = (map_tensors(lambda _: _SLOT, nested) for nested in (result, call.values))
        ctx.call = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, needed = ctx.call, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():  # For a second derivative. Views keep a tensor that was passed twice apart.
            with dispatch.recording_gradients():
                values = _with_tensors(call.values, [tensor.view_as(tensor) for tensor in ctx.saved_tensors])
                found = call.gradient.differentiate(grads, needed, values, create_graph=True)
        else:
            found = call.backward(list(grads), list(needed), *_with_tensors(call.values, ctx.saved_tensors))
        remaining = iter(found)
        return None, *(next(remaining) if need else None for need in needed)


_SLOT = object()  # Stands for a tensor, so that only autograd keeps tensors alive.


def _with_tensors(value: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)

    def fill(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [*map(fill, item)] if isinstance(item, list) else tuple(map(fill, item))
        return next(remaining) if item is _SLOT or isinstance(item, Tensor) else item

    return fill(value)


def can_need_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def history(results: Sequence[Tensor], stops: Container[Any] = ()) -> list[Any]:
    """Return the autograd nodes that `results` lead back to, as far as `stops`."""
    found: dict[Any, None] = {}
    pending: list[Any] = [result.grad_fn for result in results]
    while pending:
        if (step := pending.pop()) is not None and step not in found:
            found[step] = None
            pending += [] if step in stops else [earlier for earlier, _ in step.next_functions]
    return list(found)


def is_own_formula(step: Any) -> bool:
    """Return whether an autograd node runs a backward that a user wrote, and not an op's reference or torch's own."""
    is_derived = autograd.function_of(step) is _Recorded or "fxgraft_backward" in step.name()
    return autograd.is_custom(step) and not is_derived and not autograd.stands_for_no_formula(step)


def reached_from(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """Return the ids of those `inputs`, and of any other leaves, that the history of `results` leads back to."""
    stops = {tensor.grad_fn: tensor for tensor in inputs if tensor.grad_fn is not None}
    ends = [stops.get(step, getattr(step, "variable", None)) for step in history(results, stops)]
    leaves = [result for result in results if result.requires_grad and result.grad_fn is None]
    return {id(tensor) for tensor in (*ends, *leaves) if tensor is not None}


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(same_elements(first, second).all())


def _random_state(values: Sequence[Any]) -> list[Tensor]:
    devices = dict.fromkeys(
        tensor.device for tensor in tensors_in(values) if tensor.device.type in ("cuda", "xpu", "mps")
    )
    return [torch.get_rng_state(), *(torch.get_device_module(device).get_rng_state(device) for device in devices)]
