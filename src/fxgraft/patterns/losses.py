"""A linear layer and the cross entropy of its logits, as the head of a language model has them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft.graph.values import widened
from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.pattern import Spelling, example_tensor

X, WEIGHT, BIAS = example_tensor(2, 4, 8), example_tensor(5, 8), example_tensor(5)
_LOGITS: dict[str, tuple[Callable[[Tensor, Any], Tensor], Callable[[Any], tuple[Any, Any]]]] = {
    "": (lambda logits, _: logits, lambda _: (1.0, None)),
    "aten::mul": (lambda logits, scale: logits * scale, lambda scale: (scale, None)),  # Cohere
    "aten::div": (lambda logits, scale: logits / scale, lambda scale: (1 / scale, None)),  # Granite
    "aten::tanh": (lambda logits, cap: torch.tanh(logits / cap) * cap, lambda cap: (1.0, cap)),  # Gemma
}
"""What a model may do to its logits with a number, and the `scale` and `softcap` which that stands for."""


def _linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    scale: float,
    softcap: float | None,
) -> Tensor:
    logits = widened(F.linear(x, weight, bias)) * scale
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")


def _spelling(step: str, has_bias: bool, is_mean: bool, is_shifted: bool, is_widened: bool) -> Spelling:
    change, numbers = _LOGITS[step]

    def spelled(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, bias: Any, number: Any) -> Tensor:
        logits = change(F.linear(x, weight, bias), number)
        logits = logits[..., :-1, :] if is_shifted else logits
        logits = (widened(logits) if is_widened else logits).reshape(-1, weight.shape[0])
        return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="mean" if is_mean else "sum")

    def arguments(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, bias: Any, number: Any) -> Any:
        rows = (x[..., :-1, :] if is_shifted else x).flatten(0, -2)
        return rows, weight, bias, target, ignore_index, *numbers(number)

    def finish(total: Tensor, x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, *others: Any) -> Tensor:
        if is_mean:  # With no target, the loss is NaN and the gradients are zero.
            count = (target != ignore_index).sum()
            total = torch.where(count > 0, total / count.clamp(min=1), torch.nan)
        return total if is_widened else total.to(x.dtype)

    def applies(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, bias: Any, number: Any) -> bool:
        fits = x.dim() > 1 and weight.dim() == 2 and target.dim() == 1 and (bias is None or bias.dim() == 1)
        return fits and (is_widened or x.itemsize < 4) and (not step or number != 0)

    target = example_tensor(6 if is_shifted else 8, dtype=torch.int64)
    example = X, WEIGHT, target, -100, BIAS if has_bias else None, 1.5 if step else None
    last = "aten::mul" if step == "aten::tanh" else step or ("aten::add" if has_bias else "aten::matmul")
    needs = [("aten::nll_loss_forward", "aten::_log_softmax"), ("aten::_log_softmax", last), *[(step,)] * bool(step)]
    return Spelling(spelled, example, arguments, finish, applies, needs=needs)


_FLAGS = list(itertools.product((False, True), (True, False), (False, True), (True, False)))

linear_cross_entropy = LibraryPattern(
    "linear_cross_entropy",
    [
        *(_spelling(step, *flags) for step in _LOGITS for flags in _FLAGS),
        Spelling(_linear_cross_entropy, needs=[("aten::nll_loss_forward",), ("aten::tanh", "aten::div")]),
    ],
    (example_tensor(8, 8), WEIGHT, BIAS, example_tensor(8, dtype=torch.int64), -100, 1.5, 2.5),
)
linear_cross_entropy.optional = ["bias", "softcap"]
linear_cross_entropy.document(
    "is the summed cross entropy, in float32 or wider, of the logits `(x @ weight.T + bias) * scale`, which "
    "`tanh(logits / softcap) * softcap` may cap. `x` is a matrix, and `bias` and `softcap` may be None."
)
