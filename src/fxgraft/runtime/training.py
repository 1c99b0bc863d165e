"""A stored forward and backward `Program` as one step of autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxgraft._torch import aot_calls, fakes
from fxgraft.cache.fingerprint import Unkeyable
from fxgraft.graph.values import value_of
from fxgraft.observer import Run


@dataclass(frozen=True)
class _Tangent:
    """Says which result's gradient a backward graph takes, and in what layout."""

    result: int
    strides: Sequence[int] | None
    """None where sizes are dynamic. Then it is dense, with its dimensions in `order`."""
    order: tuple[int, ...]

    @staticmethod
    def of(result: int, example: Tensor) -> _Tangent:
        strides = [fakes.hint(stride) or 0 for stride in example.stride()]
        order = range(example.dim()) if fakes.depends_on_data(example) else _by_stride(strides)
        return _Tangent(result, None if fakes.symbols_in(example) else strides, tuple(order))

    def laid_out(self, grad: Tensor) -> Tensor:
        if self.strides is None:
            wanted = grad.permute(self.order)
            return (
                grad if wanted.is_contiguous() else wanted.contiguous().permute(_by_stride([-at for at in self.order]))
            )
        if list(grad.stride()) == self.strides:
            return grad
        return grad.new_empty_strided(grad.shape, self.strides).copy_(grad)


def _by_stride(strides: Sequence[int]) -> list[int]:
    """Return the dimensions from the largest stride to the smallest."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


@dataclass(frozen=True)
class BackwardConvention:
    """Says how a backward graph is called: with the saved numbers, the saved tensors, and then the `tangents`."""

    tangents: Sequence[_Tangent]
    gradients: Sequence[int | None]
    """For each input of the forward graph, which result is its gradient."""

    @staticmethod
    def of(module: fx.GraphModule, forward: aot_calls.Wrapping) -> BackwardConvention:
        """Read it off the final backward graph, or raise `Unkeyable`."""
        found = aot_calls.backward_wrapping(module.graph, forward)
        if isinstance(found, str):
            raise Unkeyable(found)
        return BackwardConvention([_Tangent.of(at, value_of(node)) for node, at in found[0].items()], found[1])


@dataclass(frozen=True)
class TrainingStep:
    """Runs the `forward` graph on a list of inputs, and gives results whose gradients the `backward` graph computes."""

    forward: Run
    backward: Run
    wrapping: aot_calls.Wrapping
    convention: BackwardConvention

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return _Step.apply(self, *inputs)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: TrainingStep, *inputs: Any) -> tuple[Any, ...]:
        wrapping = step.wrapping
        with fakes.as_lowered():
            everything = step.forward(list(inputs))
        results, saved = list(everything[: wrapping.returned]), everything[wrapping.returned :]
        for at, output in enumerate(wrapping.outputs):
            if output.base is not None:
                results[at] = None  # The caller makes it from its base.
            elif output.hides_view:
                results[at] = aot_calls.as_no_view(results[at])
        fixed = [result for result, output in zip(results, wrapping.outputs, strict=False) if not output.requires_grad]
        ctx.mark_non_differentiable(*filter(torch.is_tensor, fixed))
        tensors = [aot_calls.detached_if_view(value) for value in saved if isinstance(value, Tensor)]
        checked = len(tensors) - wrapping.saved_unchecked
        ctx.save_for_backward(*tensors[:checked])
        ctx.step, ctx.unchecked = step, tensors[checked:]
        ctx.numbers = [value for value in saved if not isinstance(value, Tensor)]
        ctx.set_materialize_grads(False)
        taken = [results[tangent.result] for tangent in step.convention.tangents]
        ctx.kinds = [(result.shape, {"dtype": result.dtype, "device": result.device}) for result in taken]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        step: TrainingStep = ctx.step
        inputs = [*ctx.numbers, *ctx.saved_tensors, *ctx.unchecked]
        ctx.maybe_clear_saved_tensors()
        for tangent, (shape, kind) in zip(step.convention.tangents, ctx.kinds, strict=True):
            grad = grads[tangent.result]
            inputs.append(tangent.laid_out(torch.zeros(shape, **kind) if grad is None else grad))
        if torch.is_grad_enabled():
            results = _Once.apply(step.backward, *inputs)
        else:
            with fakes.as_lowered():
                results = step.backward(inputs)
        return None, *(None if at is None else results[at] for at in step.convention.gradients)


class _Once(torch.autograd.Function):
    """Runs a backward graph under `create_graph=True`. As after a capture, its results cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, run: Run, *inputs: Any) -> tuple[Any, ...]:
        with fakes.as_lowered():
            return tuple(run(list(inputs)))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError("A compiled model does not support double backward")
