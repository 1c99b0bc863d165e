"""Gradients of an op: the forward runs its kernel, and the backward differentiates its reference.

The backward is an op of its own, so the reference runs on real values under `torch.compile` too, and a missing
gradient raises when it is asked for, not when the forward is compiled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import dispatch
from fxgraft.ops.comparing import same_elements
from fxgraft.ops.schema import Parameter, Schema, map_tensors, tensors_in


@torch.library.custom_op("fxgraft_backward::snapshot", mutates_args=())
def _snapshot(tensor: Tensor) -> Tensor:
    """A clone that a compiler keeps: it would drop `clone`, and save for the backward a tensor that is then written."""
    return tensor.clone()


_snapshot.register_fake(torch.empty_like)
_snapshot.register_autograd(lambda ctx, grad: grad)


class Gradient:
    """Differentiates one op. Its results are its output tensors, then the new values of the tensors it writes."""

    def __init__(self, name: str, schema: Schema, reference: Callable[..., Any]) -> None:
        self.name, self.schema, self.reference = name, schema, reference

    @property
    def backward_schema(self) -> Schema:
        fields: Any = {"default": inspect.Parameter.empty, "keyword_only": False, "written": False, "sequence": None}
        leading = (Parameter("grads_", "Tensor?[]", **fields), Parameter("needed_", "bool[]", **fields))
        return Schema(
            (*leading, *(dataclasses.replace(each, **fields) for each in self.schema.parameters)), ("Tensor[]",)
        )

    def record(self, forward: Callable[..., Any], backward: Callable[..., Any], values: list[Any]) -> Any:
        """Runs `forward`, and has autograd call the op `backward` for its gradient."""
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
        """The kernel of the backward op."""
        with dispatch.recording_gradients():
            inputs = [each.detach().requires_grad_(need) for each, need in zip(tensors_in(values), needed, strict=True)]
            found = self.differentiate(grads, needed, _with_tensors(values, inputs), create_graph=False)
        fresh: list[Tensor] = []
        for each in found:
            shared = any(dispatch.shares_memory(each, other) for other in (*tensors_in((grads, values)), *fresh))
            keep = each.is_contiguous() and each.storage_offset() == 0 and not shared
            fresh.append(each if keep else each.clone(memory_format=torch.contiguous_format))
        return fresh

    @staticmethod
    def backward_fake(grads: Sequence[Tensor | None], needed: Sequence[bool], *values: Any) -> list[Tensor]:
        return [each.new_empty(each.shape) for each, need in zip(tensors_in(values), needed, strict=True) if need]

    def differentiate(
        self, grads: Sequence[Tensor | None], needed: Sequence[bool], values: Sequence[Any], create_graph: bool
    ) -> list[Tensor]:
        """The gradients of the `needed` tensors among `values`."""
        wanted = [each for each, need in zip(tensors_in(values), needed, strict=True) if need]
        results = self._results(values)
        pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
        if any(not result.requires_grad and grad.any() for result, grad in pairs) and (
            not any(each.requires_grad for each in results) or self._hides_a_use(wanted, values, results)
        ):
            raise self._error("its reference gives a result that autograd did not record")
        pairs = [(result, grad) for result, grad in pairs if result.requires_grad]
        outputs, seeds = [result for result, _ in pairs], [grad for _, grad in pairs]
        reached = _reached(results, wanted)
        if reached - {id(each) for each in wanted}:
            raise self._error("its reference uses a tensor that requires a gradient but is not an argument")
        if self._hides_a_use([each for each in wanted if id(each) not in reached], values, results):
            raise self._error("its reference uses an argument in a way that autograd did not record")
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if outputs:
            found = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True, create_graph=create_graph)
        return [torch.zeros_like(each) if grad is None else grad for each, grad in zip(wanted, found, strict=True)]

    def refuse_held_tensors(self) -> None:
        """Eager autograd follows a tensor that the body holds, but a compiled call that records nothing would not."""
        named: dict[str, Any] = {}
        with contextlib.suppress(TypeError, ValueError):  # It is no function, or one of its cells is empty.
            variables = inspect.getclosurevars(self.reference)
            named = {**variables.globals, **variables.nonlocals}
        for name, value in named.items():
            held = value.parameters() if isinstance(value, torch.nn.Module) else [value]
            if any(isinstance(each, Tensor) and each.requires_grad for each in held):
                raise self._error(f"its reference uses {name}, which requires a gradient but is not an argument")

    def _with_written_copied(self, values: Sequence[Any], copy: Callable[[Tensor], Tensor]) -> list[Any]:
        pairs = zip(self.schema.parameters, values, strict=True)
        return [map_tensors(copy, value) if each.written else value for each, value in pairs]

    def _results(self, values: Sequence[Any]) -> list[Tensor]:
        copies = self._with_written_copied(values, torch.clone)
        old, new = self.schema.written(values), self.schema.written(copies)
        histories = [each.grad_fn for each in new]
        state = _random_state(values)
        try:
            outputs = tensors_in(self.schema.call(self.reference, copies))
        except Exception as error:
            raise self._error(f"its reference does not run under autograd ({error})") from error
        if not all(map(torch.equal, state, _random_state(values))):
            raise self._error("its reference draws random numbers, so running it again gives another result")
        for before, after, history in zip(old, new, histories, strict=True):
            if after.requires_grad and after.grad_fn is history and not _same(before, after):
                raise self._error("its reference writes an argument in a way that autograd did not record")
        return [*outputs, *new]

    def _hides_a_use(self, suspects: Sequence[Tensor], values: Sequence[Any], results: Sequence[Tensor]) -> bool:
        """Whether the results depend on tensors to which autograd gives no gradient; an unused one gets zero."""
        if not suspects:
            return False
        ids = {id(each) for each in suspects}
        with torch.no_grad():
            moved = self._results(map_tensors(lambda each: each * 1.5 + 0.25 if id(each) in ids else each, values))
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
        results = (*tensors_in(result), *(each.clone() for each in schema.written(call.values)))
        call.result, call.values = (map_tensors(lambda _: _SLOT, each) for each in (result, call.values))
        ctx.call = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, needed = ctx.call, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():  # For a second derivative. Views keep a tensor that was passed twice apart.
            with dispatch.recording_gradients():
                values = _with_tensors(call.values, [each.view_as(each) for each in ctx.saved_tensors])
                found = call.gradient.differentiate(grads, needed, values, create_graph=True)
        else:
            found = call.backward(list(grads), list(needed), *_with_tensors(call.values, ctx.saved_tensors))
        remaining = iter(found)
        return None, *(next(remaining) if need else None for need in needed)


_SLOT = object()  # Stands for a tensor, so that only autograd keeps tensors alive.


def _with_tensors(value: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)

    def fill(each: Any) -> Any:
        if isinstance(each, (list, tuple)):
            return [*map(fill, each)] if isinstance(each, list) else tuple(map(fill, each))
        return next(remaining) if each is _SLOT or isinstance(each, Tensor) else each

    return fill(value)


def _reached(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """The ids of those `inputs`, and of any other leaves, that the history of `results` leads back to."""
    stops = {each.grad_fn: each for each in inputs if each.grad_fn is not None}
    reached = {id(each) for each in results if each.requires_grad and each.grad_fn is None}
    pending: list[Any] = [each.grad_fn for each in results]
    seen = {None}
    while pending:
        step = pending.pop()
        if step in seen:
            continue
        seen.add(step)
        if step in stops:
            reached.add(id(stops[step]))
        elif hasattr(step, "variable"):
            reached.add(id(step.variable))
        else:
            pending += [earlier for earlier, _ in step.next_functions]
    return reached


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(same_elements(first, second).all())


def _random_state(values: Sequence[Any]) -> list[Tensor]:
    devices = dict.fromkeys(each.device for each in tensors_in(values) if each.device.type in ("cuda", "xpu", "mps"))
    return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]
