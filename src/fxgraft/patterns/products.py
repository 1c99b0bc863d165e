"""Linear layers. `weight` is `[out, in]`, and `bias` is `[out]` or None."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fxgraft.patterns.library import LibraryPattern
from fxgraft.rewrite.pattern import Spelling, example_tensor

X, WEIGHT, BIAS = example_tensor(2, 3, 8), example_tensor(4, 8), example_tensor(4)
TURNED = example_tensor(8, 4)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Return False for a product of two batches, or a residual added afterwards: that is no linear layer."""
    return weight.dim() == 2 and (bias is None or bias.dim() == 1)


linear = LibraryPattern(
    "linear",
    [
        Spelling(_linear, applies=_fits),
        # GPT-2 keeps its weights transposed.
        Spelling(
            lambda x, weight, bias: x @ weight + bias, (X, TURNED, BIAS), lambda x, w, b: (x, w.t(), b), applies=_fits
        ),
        Spelling(lambda x, weight: F.linear(x, weight), (X, WEIGHT), lambda x, w: (x, w, None), applies=_fits),
        Spelling(lambda x, weight: x @ weight, (X, TURNED), lambda x, w: (x, w.t(), None), applies=_fits),
    ],
    (X, WEIGHT, BIAS),
)
linear.document("is `x @ weight.T + bias`. `bias` may be None.")
