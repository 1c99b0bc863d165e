"""Rules with ops that write, on either side."""

import pytest
import torch
from watching import agrees, scale_, tensors, written_at

import fxgraft as fg


@fg.op("writing::exp_into", mutates=("out",))
def exp_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x.exp())


@fg.op("writing::neg_into", mutates=("out",))
def neg_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(-x)


@fg.op("writing::both_into", mutates=("out",))
def both_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(-x.exp())


@fg.op("writing::add_and_double_", mutates=("x", "total"))
def add_and_double_(x: torch.Tensor, total: torch.Tensor) -> None:
    total.add_(x)
    x.copy_(total * 2)


def two_steps(out, scratch, x):
    exp_into(scratch, x)
    neg_into(out, scratch)


def with_own_buffers(x):
    out, scratch = torch.empty_like(x), torch.empty_like(x)
    two_steps(out, scratch, x)
    return out


def fused_with_own_buffer(x):
    out = torch.empty_like(x)
    both_into(out, x)
    return out


def twice(x):
    scale_(x, 2.0)
    scale_(x, 3.0)


def in_place(x, residual):
    add_and_double_(x, residual)
    return x, residual


FUSE = fg.Rule(two_steps, lambda out, scratch, x: both_into(out, x))
TWICE = fg.Rule(twice, lambda x: scale_(x, 6.0))
IN_PLACE = fg.Rule(lambda x, residual: ((x + residual) * 2, x + residual), in_place, name="in_place")
COMPILERS = pytest.mark.parametrize("compiler", ["eager", "inductor"])


@pytest.mark.parametrize("rule", [FUSE, fg.Rule(with_own_buffers, fused_with_own_buffer)])
def test_output_arguments(rule):
    watch = agrees(lambda x: with_own_buffers(x) + 1, tensors((3, 4)), passes=[rule])
    assert watch.count == len(watch.calls(both_into)) == 1
    assert not watch.calls([exp_into, neg_into, "aten::clone"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_output_arguments_that_are_reshaped(dynamic):
    def program(x):
        out, scratch = torch.empty_like(x), torch.empty_like(x)
        two_steps(out.view(-1, 4), scratch.view(-1, 4), x.view(-1, 4))
        return out

    watch = agrees(program, tensors((2, 3, 4)), passes=[FUSE], dynamic=dynamic)
    assert watch.count == 1
    assert not watch.calls("aten::clone")


def test_a_scratch_buffer_that_is_read_later():
    def program(x):
        out, scratch = torch.empty_like(x), torch.empty_like(x)
        two_steps(out, scratch, x)
        return out + scratch

    assert agrees(program, tensors((3, 4)), passes=[FUSE]).count == 0


@COMPILERS
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.view(-1), lambda x: x[1:], lambda x: x[1]])
def test_the_write_reaches_the_callers_tensor_with_no_copy(compiler, part):
    once = fg.Rule(lambda x: scale_(x, 2.0), lambda x: twice_in_halves(x))
    watch = agrees(lambda x: scale_(part(x), 2.0), tensors((3, 4)), passes=[once], compiler=compiler)
    assert (watch.count, watch.copies) == (1, {})
    x = torch.ones(3, 4)
    torch.compile(lambda x: scale_(part(x), 2.0), backend=fg.Backend([once], compiler=compiler))(x)
    assert written_at[-2:] == [part(x).data_ptr()] * 2


def twice_in_halves(x):
    scale_(x, 4.0)
    scale_(x, 0.5)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.view(-1), lambda x: x[1:], lambda x: x[1]])
def test_two_writes_become_one(part):
    watch = agrees(lambda x: twice(part(x)), tensors((3, 4)), passes=[TWICE])
    assert watch.count == len(watch.calls(scale_)) == 1


@COMPILERS
def test_an_input_that_is_still_needed_is_copied(compiler):
    def program(x, y):
        states = []
        for _ in range(3):
            states.append(y)
            y = x.sin() + y
            x = y * 2
        return x, states

    watch = agrees(program, tensors((3, 4), (3, 4)), passes=[IN_PLACE], compiler=compiler)
    assert (watch.count, watch.copies) == (3, {"in_place": 3})


def test_values_of_the_graphs_own_are_not_copied():
    watch = agrees(lambda x: (x.sin() + x.cos()) * 2, tensors((3, 4)), passes=[IN_PLACE])
    assert (watch.count, watch.copies) == (1, {})


@pytest.mark.parametrize("other", [lambda s: s, lambda s: s.t(), lambda s: s[0].expand(4, 4)])
def test_written_arguments_that_overlap(other):
    def program(x):
        s = x.sin()
        return (s + other(s)) * 2

    assert agrees(program, tensors((4, 4)), passes=[IN_PLACE]).count == 1


@fg.op("writing::gate_", mutates="a")
def gate_(a: torch.Tensor, b: torch.Tensor) -> None:
    a.tanh_().mul_(b)


def gated_in_place(a, b):
    gate_(a, b)
    return a


GATE = [fg.Rule(lambda a, b: a.tanh() * b, gated_in_place)]


@pytest.mark.parametrize("where", ["passes", "post_grad_passes"])
def test_inductor_keeps_a_written_argument_apart_from_one_that_is_read(where):
    def program(x):
        a, b, c = x.exp(), x.sin(), x.cos()
        return a.tanh() * a, b.tanh() * b[0], c.tanh() * c.t()

    assert agrees(program, tensors((4, 4)), compiler="inductor", **{where: GATE}).count == 3


def test_an_expanded_input_is_copied_before_it_is_written():
    def program(x, row):
        return row.expand_as(x).tanh() * x

    for backend in (fg.Backend(GATE, compiler="eager"), fg.Backend((), post_grad_passes=GATE)):
        report = fg.check(program, tensors((4, 4), (4,)), backend=backend, expect=[gate_])
        report.assert_ok()


@fg.op("writing::overlap_", mutates="a", fake=lambda a, b: a.new_empty((), dtype=torch.bool))
def overlap_(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.tensor(a.add_(1).data_ptr() == b.data_ptr())


def test_inductor_keeps_the_programs_own_copy_and_its_own_overlap():
    def program(x, cache):
        kept = x.exp()
        return overlap_(kept.clone(), kept), overlap_(cache, cache)

    agrees(program, tensors((4, 4), (4, 4)), compiler="inductor")


@pytest.mark.parametrize("where", ["passes", "post_grad_passes"])
def test_inductor_copies_the_right_part_of_a_tensor(where):
    def program(x, y):
        made = x @ x
        return x[2:].tanh() * y, made[1:3].tanh() * y, made

    assert agrees(program, tensors((4, 4), (2, 4)), compiler="inductor", **{where: GATE}).count == 2


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_rule_that_returns_its_argument_makes_no_write_overlap(compiler):
    def program(x, y):
        gate_(x, x.neg().neg())
        gate_(copy := y.neg().neg(), y)
        return x + copy

    undo = fg.Rule(lambda x: x.neg().neg(), lambda x: x)
    assert agrees(program, tensors((4, 4), (4, 4)), passes=[undo], compiler=compiler).count == 2
