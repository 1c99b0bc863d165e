"""Where a user's rule must fire."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from watching import agrees, tensors

import fxgraft as fg


@fg.op("matching::gate")
def gate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.sigmoid() * b


@fg.op("matching::shift")
def shift(a: torch.Tensor, c: float) -> torch.Tensor:
    return (a + c).log()


GATE = fg.Rule(lambda a, b: a.sigmoid() * b, gate, name="gate")
SHIFT = fg.Rule(lambda a, c: (a + c).log(), shift, example=(torch.ones(2), 0.5), name="shift")
PAIR = tensors((4, 6), (4, 6))


def same(pattern, **options):
    """A rule whose replacement is its pattern."""
    return fg.Rule(pattern, pattern, **options)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: y * torch.sigmoid(x),
        lambda x, y: x.sigmoid().mul_(y),
        lambda x, y: x.clone().sigmoid_().t().t().contiguous().to(torch.float32) * y,
        lambda x, y: x.sigmoid().double().float()[:, :] * y,
        lambda x, y: x.sigmoid().view(24) * y.view(24),
        lambda x, y: x.t().sigmoid() * y.t(),
        lambda x, y: x[1:3].sigmoid() * y[0],
    ],
)
def test_sees_through_spellings(program):
    watch = agrees(program, PAIR, passes=[GATE])
    assert watch.count == len(watch.calls(gate)) == 1
    assert not watch.calls("aten::sigmoid")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 3, 4), (0, 3)])
def test_any_dtype_and_rank(dtype, shape):
    assert agrees(lambda x, y: x.sigmoid() * y, tensors(shape, shape, dtype=dtype), passes=[GATE]).count == 1


SQUARES = [lambda x: x.pow(2), lambda x: x.square(), lambda x: x * x]
LINEARS = [
    lambda x, w, b: F.linear(x, w, b),
    lambda x, w, b: x @ w.t() + b,
    lambda x, w, b: b + torch.matmul(x, w.permute(1, 0)),
    lambda x, w, b: torch.addmm(b, x.reshape(-1, 6), w.mT).view(*x.shape[:-1], 5),
    lambda x, w, b: torch.einsum("...k,nk->...n", x, w) + b,
]


@pytest.mark.parametrize("written", SQUARES)
@pytest.mark.parametrize("sought", SQUARES)
def test_squares(written, sought):
    rule = same(lambda a: sought(a).sum(-1))
    assert agrees(lambda x: written(x).sum(2), tensors((2, 3, 4)), passes=[rule]).count == 1


@pytest.mark.parametrize("written", LINEARS)
@pytest.mark.parametrize("sought", LINEARS[:2])
@pytest.mark.parametrize("batch", [(4,), (2, 3)])
def test_linears(written, sought, batch):
    seen = []
    rule = same(
        lambda x, w, b: sought(x, w, b).relu(),
        example=tensors((2, 3), (4, 3), (4,)),
        when=lambda x, w, b: not seen.append(tuple(w.shape)),
    )
    assert agrees(lambda *args: written(*args).relu(), tensors((*batch, 6), (5, 6), (5,)), passes=[rule]).count == 1
    assert seen[-1] == (5, 6)


def test_a_linear_on_a_strided_input():
    rule = same(lambda x, w: F.linear(x, w).relu())
    program = lambda x, w: F.linear(x.transpose(0, 1), w).relu()  # noqa: E731
    for trained in (False, True):
        assert (
            agrees(program, (torch.randn(2, 3, 6), torch.randn(5, 6, requires_grad=trained)), passes=[rule]).count == 1
        )


def test_views_in_a_pattern():
    rule = same(lambda a: a.chunk(2, -1)[1].exp().transpose(0, 1) + 1, example=tensors((2, 4)))
    assert agrees(lambda x: x[:, 3:].exp().permute(1, 0) + 1, PAIR[:1], passes=[rule]).count == 1


def test_constants_are_captured_for_each_site():
    watch = agrees(lambda x, y: ((x.abs() + 1e-5).log(), (y.abs() + 2).log()), PAIR, passes=[SHIFT])
    assert [node.args[1] for node in watch.calls(shift)] == [1e-5, 2]


@pytest.mark.parametrize(
    ("pattern", "example", "program", "number"),
    [
        (lambda a, n: a.sum(n).exp(), 0, lambda x: x.sum(1).exp(), 1),
        (lambda a, n: a.view(-1, n).amax(-1), 2, lambda x: x.view(-1, 3).amax(-1), 3),
        (lambda a, n: (a * (1 / n)).exp(), 2.0, lambda x: (x * 0.125).exp(), 8.0),
        (lambda a, n: (a * (1 - n)).exp(), 0.5, lambda x: (x * 0.9).exp(), 0.1),
        (lambda a, n: F.leaky_relu(a, n).exp(), 0.5, lambda x: F.leaky_relu(x, 0.2).exp(), 0.2),
    ],
)
def test_numbers_of_every_kind(pattern, example, program, number):
    seen = []
    rule = same(pattern, example=(torch.ones(4, 4), example), when=lambda a, n: not seen.append(n))
    assert agrees(program, PAIR[:1], passes=[rule]).count == 1
    assert seen[-1] == number


def test_dynamic_sizes_stay_open():
    calls = [tensors((rows, 6), (rows, 6)) for rows in (3, 5, 9)]
    watch = agrees(lambda x, y: x.sigmoid() * y, *calls, passes=[GATE], dynamic=True)
    assert (watch.graphs, watch.count) == (1, 1)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_only_the_captured_float_is_fixed(compiler):
    def program(x, eps, rate):
        return (x.abs() + eps).log() * rate

    x = torch.randn(3, 5)
    watch = agrees(program, (x, 0.1, 2.5), (x, 0.1, 3.5), passes=[SHIFT], dynamic=True, compiler=compiler)
    assert (watch.graphs, watch.count) == (1, 1)
    assert agrees(program, (x, 0.1, 2.5), (x, 0.7, 2.5), passes=[SHIFT], dynamic=True).count == 2


def test_outputs_that_share_only_an_input():
    rule = same(lambda q, k, c: (q.sin() * c, k.cos() * c))

    def program(x, y):
        for _ in range(3):
            x, y = x.sin() * PAIR[0], y.cos() * PAIR[0]
        return x + y

    assert agrees(program, PAIR, passes=[rule]).count == 3


def test_an_input_made_after_the_first_output_is_used():
    rule = same(lambda a, b: (a.exp(), a.exp() - b))

    def program(x, y):
        e = x.exp()
        return e.sin(), e - y.cos()

    assert agrees(program, PAIR, passes=[rule]).count == 1


def test_a_result_of_the_pattern_that_the_model_drops():
    rule = same(lambda a: tuple(a.exp().max(-1)))
    assert agrees(lambda x: x.exp().max(-1).values, PAIR[:1], passes=[rule]).count == 1


def test_the_earlier_rule_wins():
    part = same(lambda a: a.sigmoid(), name="part")
    opaque = fg.Rule(lambda a: a.sigmoid(), lambda a: gate(a, torch.ones_like(a)), name="part")
    assert agrees(lambda x, y: x.sigmoid() * y, PAIR, passes=[GATE, part]).sites == {"gate": 1}
    assert agrees(lambda x, y: x.sigmoid() * y, PAIR, passes=[opaque, GATE]).sites == {"part": 1}


def test_rules_settle():
    expand = fg.Rule(lambda a: F.silu(a), lambda a: a.sigmoid() * a, name="expand")
    collapse = fg.Rule(lambda a: a.relu().relu(), lambda a: a.relu(), name="collapse")

    def program(x):
        for _ in range(40):
            x = x.relu()
        return F.silu(x)

    assert agrees(program, PAIR[:1], passes=[GATE, expand, collapse]).sites == {"gate": 1, "expand": 1, "collapse": 39}


def test_rules_that_loop_are_named():
    there = fg.Rule(lambda a: a.neg(), lambda a: a * -1, name="there")
    back = fg.Rule(lambda a: a * -1, lambda a: a.neg(), name="back")
    with pytest.raises(Exception, match="rules there and back loop"):
        agrees(lambda x: -x, PAIR[:1], passes=[there, GATE, back])


def test_a_default_rule_makes_no_loop_with_a_spelled_out_replacement():
    rule = fg.Rule(fg.patterns.rms_norm, fg.patterns.rms_norm.function, name="mine")
    watch = agrees(fg.patterns.rms_norm.function, (*tensors((3, 8), (8,)), 1e-5), passes=[rule, *fg.default_rules()])
    assert watch.sites == {"mine": 1, "rms_norm": 1}


def test_inside_a_branch():
    def program(x, y):
        return torch.cond(x.sum() > 0, lambda: x.sigmoid() * y, lambda: x - y)

    assert agrees(program, (PAIR[0].abs(), PAIR[1]), (-PAIR[0].abs(), PAIR[1]), passes=[GATE]).count == 1


def test_across_marked_regions():
    layer = torch.compiler.nested_compile_region(lambda x, y: (x * y).sigmoid())
    assert agrees(lambda x, y: layer(layer(layer(x, y), y), y), PAIR, passes=[GATE]).count == 2


def test_a_rule_is_a_pass_on_any_traced_graph():
    module = make_fx(lambda x, y: x.sigmoid() * y, tracing_mode="fake")(*PAIR)
    assert GATE(module) == 1
    torch.testing.assert_close(module(*PAIR), gate(*PAIR))


def test_a_rule_after_a_hand_written_pass():
    def expand_silu(graph):
        for node in fg.graph.find_all(graph, "aten::silu"):
            with graph.inserting_before(node):
                sigmoid = graph.call_function(torch.ops.aten.sigmoid.default, node.args)
                node.replace_all_uses_with(graph.call_function(torch.ops.aten.mul.Tensor, (sigmoid, node.args[0])))
            graph.erase_node(node)

    assert agrees(lambda x: F.silu(x), PAIR[:1], passes=[expand_silu, GATE]).count == 1


def test_passes_with_one_name_are_told_apart():
    assert list(fg.Backend([GATE, GATE, SHIFT]).passes) == ["gate", "gate_2", "shift"]


@pytest.mark.parametrize(
    ("program", "last"),
    [
        (lambda a, b, dim: torch.stack([a, b], dim).relu(), 2),
        (lambda a, b, dim: a.flip(dim) + b, 1),
        (lambda a, b, dim: a.roll(1, dim) + b, 1),
    ],
)
def test_the_last_dimension_by_either_name(program, last):
    rule = same(lambda a, b: program(a, b, -1))
    for dim in (last, last - 1):
        assert agrees(program, (*tensors((3, 3), (3, 3)), dim), passes=[rule]).count == (dim == last)


def test_a_replacements_storage_offset_does_not_show():
    packed = fg.Rule(lambda a, b: a.sigmoid() * b, lambda a, b: torch.stack([a, gate(a, b)])[1])
    assert agrees(lambda a, b: (a.sigmoid() * b).as_strided((2, 2), (1, 2), 1) + 0, PAIR, passes=[packed]).count == 1


def test_spellings_must_return_as_many_values():
    with pytest.raises(ValueError, match="return 1 and 2 values"):
        same(fg.Pattern(lambda x: x.sin().cos(), lambda x: (x.sin().cos(), x.sin())))


@pytest.mark.parametrize("shapes", [((3, 4), (4,)), ((4,), (4,)), ((4,), (4, 3)), ((2, 3, 4), (4,))])
def test_a_product_with_a_vector(shapes):
    def program(a, b):
        return (a @ b).relu()

    assert agrees(program, tensors(*shapes), passes=[same(program)]).count == 1
