"""An op for `fg.patterns.linear_cross_entropy` that works through the rows in chunks.

The loss is one number, so its gradients are known but for a factor while a chunk's logits are at hand. The op computes
them then, and the backward only scales them: three products in all, as with every logit saved.

Torch's own `F.linear_cross_entropy` is not in every release that we support, has no soft cap, and computes the rows
that are ignored.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxgraft._torch import onednn
from fxgraft.graph.values import widened
from fxgraft.ops import op

_FEWEST_LOGITS = 1 << 23
"""In a chunk. Beyond that, its logits are half as many as the weight's elements."""
_BLOCK = 1 << 20
"""How many elements of the weight's gradient are computed at once, where they cannot be added up in place."""


def _outputs(x: Tensor, weight: Tensor, needed: list[bool]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shapes = [
        shape if need else 0 for shape, need in zip((x.shape, weight.shape, weight.shape[:1]), needed, strict=True)
    ]
    dtype = torch.promote_types(x.dtype, torch.float32)
    loss, grad_x, grad_weight, grad_bias = (x.new_zeros(shape, dtype=dtype) for shape in ((), *shapes))
    return loss, grad_x, grad_weight, grad_bias


@op("fxgraft::linear_cross_entropy", fake=lambda x, weight, *others: _outputs(x, weight, others[-1]))
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    needed: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the summed loss, and its gradients for `x`, `weight` and `bias`. One that is not `needed` is empty."""
    loss, grad_x, grad_weight, grad_bias = _outputs(x, weight, needed)
    rows, (classes, width) = (target != ignore_index).nonzero()[:, 0], weight.shape
    chunks = -(-len(rows) // max(width // 2, _FEWEST_LOGITS // max(classes, 1), 1))
    for chunk in rows.chunk(chunks) if chunks else ():
        inputs, labels = x[chunk], target[chunk, None]
        logits = widened(_product(inputs, weight, bias))
        if scale != 1:
            logits *= scale
        if softcap is not None:
            capped = logits.div_(softcap).tanh_()
            logits = capped * softcap
        torch.log_softmax(logits, -1, out=logits)
        picked = logits.gather(1, labels)
        loss -= picked.sum()
        if not any(needed):
            continue
        grad = logits.exp_().scatter_(1, labels, picked.expm1())
        if softcap is not None:
            grad.addcmul_(grad, capped.square_(), value=-1)
        if scale != 1:
            grad *= scale
        if needed[2]:
            grad_bias += grad.sum(0)
        grad = grad.to(x.dtype)
        if needed[0]:
            grad_x[chunk] = widened(_product(grad, weight.T))
        if needed[1]:
            _add_product(grad_weight, grad.T, inputs.T)
        logits = grad = capped = x[:0]  # Free them before the next chunk's are made.
    return loss, grad_x, grad_weight, grad_bias


def _prefers_onednn(x: Tensor) -> bool:
    """Tell whether oneDNN is the better library. MKL, which torch calls, uses AVX-512 only on Intel's CPUs."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return x.is_cpu and x.dtype == torch.float32 and is_wide and onednn.supports(x.dtype) and x.numel() > 0


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _prefers_onednn(x) and (weight.is_contiguous() or weight.T.is_contiguous()):
        return onednn.linear(x, weight, None if bias is None else bias.contiguous())
    return torch.nn.functional.linear(x, weight, bias)


def _add_product(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """Add `x @ weight.T` to a total, which is wider than factors in half precision."""
    if total.dtype == x.dtype and not _prefers_onednn(x):
        total.addmm_(x, weight.T)
        return
    rows = max(_BLOCK // max(total.shape[1], 1), 1) if x.is_cpu else max(len(total) // 4, 1)
    for part, block in zip(total.split(rows), x.split(rows), strict=True):
        part += _product(block, weight)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, grad: Tensor, *unused: None) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return *((saved * grad).to(ctx.dtype) if need else None for saved, need in pairs), None, None, None, None, None


linear_cross_entropy.register_autograd(_backward, setup_context=_save)


def in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Stand in for the pattern."""
    needed = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return linear_cross_entropy(x, weight, bias, target, ignore_index, scale, softcap, needed)[0]
