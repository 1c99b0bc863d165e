"""`fg.triton_rules`."""

from __future__ import annotations

from fxgraft.kernels.add_rms_norm import rule as add_rms_norm
from fxgraft.kernels.rope import rule as rope
from fxgraft.kernels.swiglu import rule as swiglu
from fxgraft.rewrite import Rule


def triton_rules() -> list[Rule]:
    """Return rules that put ops with Triton kernels at the `add_rms_norm`, `swiglu` and `rope` sites on a GPU.

    They need the `triton` extra. Under `tune`, a kernel runs only where it is faster than the op's spelled-out form.

    Example:
        >>> backend = fg.Backend([*fg.triton_rules(), *fg.default_rules()])  # doctest: +SKIP
    """
    return [add_rms_norm.triton_rule(), swiglu.triton_rule(), rope.triton_rule()]
