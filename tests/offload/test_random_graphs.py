"""Random graphs with views, tuples, writes and draws, against random support."""

import random

import pytest
import torch
from mocks import Mock
from torch.fx.experimental.proxy_tensor import make_fx
from watching import Watch, tensors

import fxgraft as fg

STEPS = {
    "sin": lambda a, b: a.sin(),
    "cos": lambda a, b: a.cos(),
    "tanh": lambda a, b: a.tanh(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mm": lambda a, b: a @ b,
    "t": lambda a, b: a.t(),
    "clone": lambda a, b: a.clone(),
    "sort": lambda a, b: a.sort()[0],
    "split": lambda a, b: torch.cat(a.split(2)[::-1]),
    "rand_like": lambda a, b: torch.rand_like(a, memory_format=torch.contiguous_format),
    "neg": lambda a, b: a.neg_(),
    "sub": lambda a, b: a[0].sub_(b[1] + 1).expand(4, 4).contiguous(),
}


def random_program(rng):
    length = rng.randint(4, 25)
    steps = [(rng.choice(list(STEPS)), rng.randrange(i + 2), rng.randrange(i + 2)) for i in range(length)]
    results = [-1, *rng.choices(range(length + 2), k=4)]

    def program(x, y):
        values = [x, y]
        for name, a, b in steps:
            values.append(STEPS[name](values[a], values[b]))
        return [values[each] for each in results]

    return program


def outcome(program, args):
    """The results, the inputs afterwards, and which of them share storage."""
    torch.manual_seed(1)
    args = [each.clone() for each in args]
    values = [*program(*args), *args]
    storages = [each.untyped_storage().data_ptr() for each in values]
    return values, [storages.index(each) for each in storages]


@pytest.mark.parametrize("seed", range(80))
def test_any_plan_gives_eagers_result_and_global_is_no_worse(seed):
    rng = random.Random(seed)
    program, args = random_program(rng), tensors((4, 4), (4, 4))
    module = make_fx(program, tracing_mode="fake")(*args)
    delegates = [Mock(but=[f"aten::{name}" for name in rng.sample(list(STEPS), 5)]) for _ in range(rng.randint(1, 2))]
    least, counts = rng.randint(1, 3), {}
    for strategy in ("fast", "global"):
        watch = Watch()
        linked = fg.Offload(delegates, least, strategy=strategy).apply(module, (), watch, "inference", False)
        linked.graph.lint()  # Each block comes after all that it reads, so there is no cycle.
        torch.testing.assert_close(outcome(linked, args), outcome(program, args))
        taken = [block for block in watch.blocks if block.delegate is not None]
        assert all(block.ops >= least for block in taken)
        assert all(len(block.reasons) >= block.ops for block in watch.blocks if block.delegate is None)
        counts[strategy] = -sum(block.ops for block in taken), len(taken), len(watch.blocks)
    assert counts["global"] <= counts["fast"]
