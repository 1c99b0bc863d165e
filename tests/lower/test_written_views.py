"""A custom op writes to a view of an input that begins anywhere in its storage."""

import pytest
import torch
from mocks import Mock

import fxgraft as fg


@fg.op("views::bump_", mutates=("x",))
def bump_(x: torch.Tensor) -> None:
    x.add_(1)


@fg.op("views::drop_", mutates=("x",))
def drop_(x: torch.Tensor) -> None:
    x.sub_(-1)


def by_hand(x):
    drop_(x)
    return x


def in_torch(x):
    return x.add_(1)


def slices(x):
    bump_(x[:, 2:5])
    bump_(x[1:3])
    bump_(x[3])
    return x + 1


def rows(x):
    bump_(x[1])
    bump_(x[:, 1:3].t())
    return x + 1


def after_other_writes(x):
    x.mul_(2)
    bump_(x[1])
    x[2].add_(1)
    bump_(x[3])
    bump_(x[1:3])
    return x + 1


def keeps_the_old_value(x):
    old = x.clone()
    bump_(x[1])
    return x * old


def pattern(x):
    bump_(x)
    return x


def backends():
    yield "eager", lambda: fg.Backend(compiler="eager")
    yield "inductor", fg.Backend
    yield "split", lambda: fg.Backend(split_at=[bump_])
    yield "offload", lambda: fg.Backend(offload=fg.Offload(Mock(), min_block_size=1), compiler="eager")
    for replacement in by_hand, in_torch:
        for compiler in "eager", "inductor":
            yield (
                f"{replacement.__name__} {compiler}",
                lambda replacement=replacement, compiler=compiler: fg.Backend(
                    [fg.Rule(pattern, replacement)], compiler=compiler
                ),
            )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", dict(backends()).values(), ids=dict(backends()))
@pytest.mark.parametrize("program", [slices, rows, after_other_writes, keeps_the_old_value])
def test_each_call_writes_its_own_part_of_a_pool(program, backend, dynamic):
    compiled = torch.compile(program, backend=backend(), dynamic=dynamic)
    for start in 2, 1, 0, 3:
        ours, eagers = torch.arange(64.0).view(8, 8), torch.arange(64.0).view(8, 8)
        assert torch.equal(compiled(ours[start : start + 4]), program(eagers[start : start + 4]))
        assert torch.equal(ours, eagers)


@pytest.mark.parametrize("backend", dict(backends()).values(), ids=dict(backends()))
@pytest.mark.parametrize("program", [slices, after_other_writes])
def test_a_part_with_gaps(program, backend):
    ours, eagers = torch.arange(64.0).view(8, 8), torch.arange(64.0).view(8, 8)
    assert torch.equal(torch.compile(program, backend=backend())(ours[2:6, 2:6]), program(eagers[2:6, 2:6]))
    assert torch.equal(ours, eagers)
