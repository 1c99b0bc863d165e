"""A write to an input happens in the input's own storage."""

import pytest
import torch
from watching import agrees, barrier, scale_, store_, tensors, written_at

import fxgraft as fg

AT = torch.tensor([2])


def by_index_copy(cache, row):
    cache.index_copy_(0, AT, row)


def by_index(cache, row):
    cache[AT] = row


def by_slice(cache, row):
    cache[2:3] = row


def by_nested_views(cache, row):
    cache[1:][1][:2].add_(row[0, :2])


def by_reshape(cache, row):
    cache.view(-1, 2).index_copy_(0, AT, row[:, :2])


def by_transpose(cache, row):
    cache.t()[:, 2] = row[0]


def by_an_op(cache, row):
    store_(cache, row, AT)


def by_an_op_on_a_part(cache, row):
    store_(cache[8:], row, AT)


WAYS = [by_index_copy, by_index, by_slice, by_nested_views, by_reshape, by_transpose, by_an_op, by_an_op_on_a_part]


def decoder(write):
    def program(x, caches):
        for cache in caches:
            write(cache, x.sin())
            x = barrier(x + cache.mean(0)).tanh()
            write(cache, x)
        return x

    return program


def arguments():
    return torch.randn(1, 4), list(tensors((4096, 4), (4096, 4)))


def largest_allocation(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize(
    ("write", "compiler"),
    [*((each, "eager") for each in WAYS), (by_index_copy, "inductor"), (by_slice, "inductor"), (by_an_op, "inductor")],
)
def test_a_cache_is_never_copied(write, compiler):
    watch = agrees(decoder(write), arguments(), split_at=[barrier], compiler=compiler)
    assert not fg.graph.find_all(
        watch.finals[0], ["aten::clone", "aten::slice_scatter", "aten::index_put", "aten::index_copy"]
    )
    compiled = torch.compile(decoder(write), backend=fg.Backend(split_at=[barrier], compiler=compiler))
    args = arguments()
    compiled(*args)
    assert largest_allocation(lambda: compiled(*args)) < 4096


def test_a_cache_that_is_returned_is_not_copied():
    def program(cache, row):
        store_(cache, row, AT)
        return cache, cache[1]

    cache = torch.zeros(8, 4)
    agrees(program, (cache, torch.ones(1, 4)))
    torch.compile(program, backend=fg.Backend(compiler="eager"))(cache, torch.ones(1, 4))
    assert written_at[-1] == cache.data_ptr()


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old


def keeps_both_versions(x, y):
    old = x * 1
    new = x.index_fill(0, AT, 5.0)
    x.copy_(new)
    return old, new


def shifts(x, y):
    x[1:] = x[:-1].clone()
    return x + y


def writes_wide_and_keeps_narrow(x, y):
    x[1] = (x + y)[1]
    return x.sum()


def writes_then_reads_an_older_view(x, y):
    row = x[0]
    scale_(x, 2.0)
    y.add_(row)
    scale_(row, 3.0)
    return row * y


def changes_dtype(x, y):
    x.add_(y.double())
    return x.exp()


@pytest.mark.parametrize(
    "program",
    [swap, keeps_both_versions, shifts, writes_wide_and_keeps_narrow, writes_then_reads_an_older_view, changes_dtype],
)
@pytest.mark.parametrize("turn", [lambda x: x, lambda x: x.t()])
def test_every_reader_sees_its_own_version(program, turn):
    agrees(program, tuple(map(turn, tensors((4, 4), (4, 4)))))


def test_batch_norm_updates_its_statistics():
    def program(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    agrees(program, (torch.randn(4, 3, requires_grad=True), torch.zeros(3), torch.ones(3)))


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_declared_effects_keep_their_order(compiler):
    log = []

    @torch.library.custom_op(f"in_place::note_{compiler}", mutates_args=())
    def note(x: torch.Tensor, label: int) -> None:
        log.append(label)

    note.register_fake(lambda x, label: None)
    note.register_effect(torch.library.EffectType.ORDERED)

    def program(x):
        note(x.exp(), 1)
        y = barrier(x)
        note(x, 2)
        note(y, 3)
        return y

    agrees(program, tensors((3,)), split_at=[barrier], compiler=compiler)
    assert log == [1, 2, 3] * 2


def saves(keep, x, other):
    old = keep(x)
    x.add_(1)
    other.copy_(old)
    return x + 1


def swaps(keep, x, other):
    first, second = keep(x), keep(other)
    x.copy_(second)
    other.copy_(first)
    return x + 1


def turns(keep, x, other):
    x.copy_(keep(x).t())
    return other + 1


@pytest.mark.parametrize("program", [saves, swaps, turns])
@pytest.mark.parametrize("how", ["clone", "rule", "post-grad rule"])
def test_inductor_stores_an_inputs_old_value(program, how):
    keep = torch.clone if how == "clone" else lambda x: x.neg().neg()
    undo = [fg.Rule(lambda x: x.neg().neg(), lambda x: x)]
    rules = {"post_grad_passes" if how == "post-grad rule" else "passes": undo}
    watch = agrees(lambda *args: program(keep, *args), tensors((4, 4), (4, 4)), compiler="inductor", **rules)
    assert bool(watch.count) == (how != "clone")


@pytest.mark.parametrize("program", [saves, swaps, turns])
def test_a_rule_that_returns_its_argument_gives_the_old_value(program):
    undo = [fg.Rule(lambda x: x.neg().neg(), lambda x: x)]
    assert agrees(lambda *args: program(lambda x: x.neg().neg(), *args), tensors((4, 4), (4, 4)), passes=undo).count


ORDER = torch.tensor([1, 2, 3, 0])
SHUFFLES = [
    lambda x: x[1:].copy_(x[:-1].clone()),
    lambda x: x.index_put_((ORDER,), x.clone()),
    lambda x: x.index_copy_(0, ORDER, x.clone()),
    lambda x: x.index_add_(0, ORDER, x.clone()),
]


def test_inductor_stores_a_tensors_own_old_rows():
    def program(*given):
        made = [each @ each.T for each in given]
        for shuffle, *targets in zip(SHUFFLES, given, made, strict=True):
            for each in targets:
                shuffle(each)
        return made, [each.relu() for each in given]

    agrees(program, tensors(*[(4, 8)] * len(SHUFFLES)), compiler="inductor")
