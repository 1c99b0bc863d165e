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


BACKENDS = dict(backends())
QUICK = [name for name in BACKENDS if name == "offload" or name.endswith("eager")]


@pytest.mark.parametrize(
    ("program", "dynamic", "backend"),
    [
        *((program, False, name) for program in (slices, keeps_the_old_value) for name in BACKENDS),
        *((after_other_writes, True, name) for name in BACKENDS),
        *((rows, False, name) for name in (*QUICK, "inductor")),
        *((slices, True, name) for name in ("eager", "inductor")),
    ],
)
def test_each_call_writes_its_own_part_of_a_pool(program, backend, dynamic):
    compiled = torch.compile(program, backend=BACKENDS[backend](), dynamic=dynamic)
    for start in 2, 1, 0, 3:
        ours, eagers = torch.arange(64.0).view(8, 8), torch.arange(64.0).view(8, 8)
        assert torch.equal(compiled(ours[start : start + 4]), program(eagers[start : start + 4]))
        assert torch.equal(ours, eagers)


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("program", [slices, after_other_writes])
def test_a_part_with_gaps(program, backend):
    ours, eagers = torch.arange(64.0).view(8, 8), torch.arange(64.0).view(8, 8)
    assert torch.equal(torch.compile(program, backend=backend())(ours[2:6, 2:6]), program(eagers[2:6, 2:6]))
    assert torch.equal(ours, eagers)


def at_a_row(x, index):
    bump_(x.select(0, index.item()))
    return x + 1


def at_a_slice(x, index):
    torch._check((start := index.item()) >= 0)
    torch._check(start < 4)
    bump_(x.narrow(0, start, 1))
    return x + 1


def beside_the_models_own_strides(x, index):
    bump_(x.select(0, index.item()))
    return x.as_strided((2, 3), (8, 1), 17) + (x * 2).as_strided((2, 3), (8, 1), 3)


@pytest.mark.parametrize("backend", [None, fg.Backend(compiler="eager")], ids=["default", "eager"])
@pytest.mark.parametrize("program", [at_a_row, at_a_slice, beside_the_models_own_strides])
def test_a_view_at_an_index_that_depends_on_data(program, backend):
    if program is at_a_slice and backend is None and torch.__version__ < "2.13":
        pytest.skip("Older Inductors raise for a write to a slice whose bounds depend on data")
    compiled = fg.compile(program, backend)
    for start, rows, index in (2, 4, 1), (1, 4, 3), (3, 5, 2):
        ours, eagers, index = torch.arange(64.0).view(8, 8), torch.arange(64.0).view(8, 8), torch.tensor(index)
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            result = compiled(ours[start : start + rows], index)
        assert torch.equal(result, program(eagers[start : start + rows], index))
        assert torch.equal(ours, eagers)
