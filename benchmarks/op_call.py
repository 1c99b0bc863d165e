"""The cost of one call of an op with gradients off, as a ratio to a bare `Library.impl` op with the same body."""

import functools
import timeit

import torch
from torch import Tensor

import fxgraft as fg

CALLS, ROUNDS = 1000, 100


def allocate(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.empty_like(x)


def write(out: Tensor, x: Tensor) -> None:
    out.copy_(x)


def main() -> None:
    library = torch.library.Library("op_call", "FRAGMENT")
    x, y = torch.ones(8), torch.ones(8)
    for body, mutates, args in [(allocate, (), (x, y, 1e-6)), (write, ("out",), (x, y))]:
        name = body.__name__
        ours = fg.op(f"op_call::{name}", mutates=mutates)(body)
        guarded = fg.op(f"op_call::{name}_guarded", mutates=mutates)(body)
        guarded.kernel("cpu", when=lambda *args: True)(body)
        library.define(f"{name}_bare{ours.schema}")
        library.impl(f"{name}_bare", body, "CPU")
        ways = {
            "Library.impl": getattr(torch.ops.op_call, f"{name}_bare").default,
            "fg.op": ours,
            "fg.op, from compiled code": ours.overload,
            "fg.op, a kernel with when": guarded,
            "custom_op": torch.library.custom_op(f"op_call::{name}_custom", body, mutates_args=mutates),
        }
        for mode in (torch.no_grad, torch.inference_mode):
            best = dict.fromkeys(ways, float("inf"))
            with mode():
                for _ in range(ROUNDS):  # Interleaved, so that a slow spell of the machine hits each way alike.
                    for label, call in ways.items():
                        best[label] = min(best[label], timeit.timeit(functools.partial(call, *args), number=CALLS))
            print(f"{name}, under {mode.__name__}")
            for label, seconds in best.items():
                print(f"  {label:28}{seconds / CALLS * 1e6:6.2f} us {seconds / best['Library.impl']:6.2f}x")


if __name__ == "__main__":
    main()
