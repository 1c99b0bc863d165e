import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from tiny import Transformer, ids
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from watching import Watch, agrees, barrier, tensors

import fxgraft as fg

calls = Counter()


@fg.op("own::swiglu_backward")
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, factor: float = 1.0) -> tuple[Tensor, Tensor]:
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid * factor


@swiglu_backward.kernel("cpu")
def _(*args):
    calls["backward"] += 1
    return swiglu_backward.reference(*args)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def as_op(name, factor=1.0):
    op = fg.op(f"own::{name}")(gated)
    op.register_autograd(lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors, factor), setup_context=save_inputs)
    return op


swiglu = as_op("swiglu")
custom = torch.library.custom_op("own::custom", gated, mutates_args=())
custom.register_fake(gated)
custom.register_autograd(lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors), setup_context=save_inputs)


class Function(torch.autograd.Function):
    forward, setup_context = staticmethod(gated), staticmethod(save_inputs)

    @staticmethod
    def backward(ctx, grad):
        return swiglu_backward(grad, *ctx.saved_tensors)


SWIGLU = fg.Rule(fg.patterns.swiglu, swiglu)


def layer(x, w):
    return F.silu(x @ w) * x


def trains(program, rules=(SWIGLU,), shapes=(((4, 6), (6, 6)),), **options):
    """Return the `Watch`, and how often the backward kernel ran."""
    calls.clear()
    watch = agrees(program, *(tensors(*call, requires_grad=True) for call in shapes), passes=rules, **options)
    return watch, calls["backward"]


@pytest.mark.parametrize("replacement", [swiglu, custom, Function.apply])
def test_the_replacement_is_differentiated_by_its_backward(replacement):
    watch, count = trains(lambda x, w: layer(layer(x, w), w), [fg.Rule(fg.patterns.swiglu, replacement)])
    assert (watch.count, count, watch.reasons) == (2, 2, "")
    assert not fg.graph.find_all(watch.finals[1], "aten::sigmoid")


def in_place(x, w):
    h = x @ w
    F.silu(h, inplace=True)
    h *= x
    return h.add_(1)


def mutated_later(x, w):
    up = x * 2
    result = F.silu(x @ w) * up.flip(0).flip(0)
    result[0] = 1
    return result


def under_autocast(x, w):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return F.silu(x @ w) * (x @ w.T)


def beside_no_grad(x, w):
    with torch.no_grad():
        frozen = layer(x, w)
    return layer(x * frozen, w)


@pytest.mark.parametrize(
    ("program", "sites"),
    [
        (in_place, 1),
        (mutated_later, 1),
        (under_autocast, 1),
        (beside_no_grad, 2),
        (lambda x, w: checkpoint(layer, x, w, use_reentrant=False), 1),
        (lambda x, w: F.silu(x @ w) * x.detach(), 1),
        (lambda x, w: gated(*(x @ w).chunk(2, -1)).t(), 1),
    ],
)
def test_in_ordinary_programs(program, sites):
    watch, count = trains(program, tolerance=0.05 if program is under_autocast else 1e-4)
    assert (watch.count, count) == (sites, 1), watch.reasons


def test_dynamic_sizes():
    def program(x, w):
        return checkpoint(layer, x.flatten(0, 1), w, use_reentrant=False).view(x.shape) + layer(x, w)

    watch, count = trains(program, shapes=[((2, 3, 6), (6, 6)), ((4, 5, 6), (6, 6))], dynamic=True)
    assert (watch.graphs, watch.count, count) == (1, 2, 4)


def hooked(x, w):
    active = F.silu(x @ w)
    with torch.no_grad():
        scale = w.abs().max()
    return active * x, scale


@pytest.mark.parametrize(
    ("program", "reason"),
    [(lambda x, w: F.silu(x @ w).detach() * x, "aten::detach stops a gradient"), (hooked, "spans a change of mode")],
)
def test_where_the_backward_cannot_be_used_the_site_is_refused(program, reason):
    watch, count = trains(program)
    assert (watch.count, count) == (0, 0)
    assert reason in watch.reasons


def test_a_backward_that_cannot_be_traced_or_loses_a_gradient_is_refused():
    class Opaque(Function):
        backward = staticmethod(lambda ctx, grad: (torch.from_numpy(grad.numpy()),) * 2)

    rules = [fg.Rule(fg.patterns.swiglu, f) for f in (Opaque.apply, lambda gate, up: swiglu(gate, up.detach()))]
    watch, _ = trains(layer, rules)
    assert watch.count == 0
    assert "numpy" in watch.reasons and "no gradient reaches the argument float32[4, 6]" in watch.reasons


def test_with_a_formula_missing_the_backward_stays_the_patterns():
    bare = torch.library.custom_op("own::bare", gated, mutates_args=())
    bare.register_fake(gated)
    watch, count = trains(layer, [fg.Rule(fg.patterns.swiglu, lambda gate, up: barrier(bare(gate, up)))])
    assert (watch.count, count) == (1, 0)


def test_only_what_it_saves_is_kept():
    class Recomputing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return (x @ w).logsumexp(-1)

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            wide = (x @ w).softmax(-1) * grad[:, None]
            return wide @ w.T, x.T @ wide

    def program(x, w):
        return (x @ w).logsumexp(-1)

    watch, _ = trains(program, [fg.Rule(program, Recomputing.apply)], [((40, 2), (2, 50))])
    kept = watch.finals[0].graph.output_node().all_input_nodes
    assert watch.count == 1 and max(node.meta["val"].numel() for node in kept) <= 100


def test_the_earlier_rule_wins_and_a_site_may_have_several_outputs():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return barrier(x)

        @staticmethod
        def backward(ctx, grad):
            return swiglu_backward(grad, grad, grad)[0] * 0 + grad

    def own(pattern):
        return fg.Rule(pattern, lambda x, *others: pattern(Norm.apply(x), *others))

    model, args = Transformer(layers=1), ids()
    for first, expected in (own(fg.patterns.add_rms_norm), 3), (fg.Rule(*[fg.patterns.add_rms_norm] * 2), 1):
        rules = [first, own(fg.patterns.rms_norm)]
        report = fg.check(model, args, backend=fg.Backend(rules, compiler="eager"), grad=True, forbid=[])
        report.assert_ok()
        assert report.matches["add_rms_norm"] == 2
        assert len(fg.graph.find_all(report.graphs[1].final, swiglu_backward)) == expected


def test_a_prepared_weight_in_a_frozen_layer():
    turned = fg.prepare(
        lambda weight: calls.update(["prepare"]) or weight.t().contiguous(), fake=lambda w: w.new_empty(6, 6)
    )

    class Frozen(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, packed):
            ctx.save_for_backward(packed)
            return x @ packed

        @staticmethod
        def backward(ctx, grad):
            return barrier(grad @ ctx.saved_tensors[0].t()), None

    rule = fg.Rule(fg.patterns.linear, lambda x, weight, bias: Frozen.apply(x, turned(weight)))
    model = torch.nn.Sequential(*(torch.nn.Linear(6, 6, bias=False) for _ in range(2)))
    model[1].requires_grad_(False)
    watch, _ = trains(lambda x: checkpoint(model, x, use_reentrant=False), [rule], [((4, 6),)] * 2)
    assert (watch.count, calls["prepare"]) == (1, 1), watch.reasons
    assert fg.graph.find_all(watch.finals[1], barrier) and "no gradient reaches" in watch.reasons


@pytest.mark.parametrize("with_backward", [False, True])
def test_a_prepared_weight_that_trains_gets_its_gradient_and_stays_live(with_backward):
    turned = fg.prepare(lambda weight: weight.t().contiguous())

    class Packed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, packed := turned(weight))
            return x @ packed

        @staticmethod
        def backward(ctx, grad):
            x, packed = ctx.saved_tensors
            return grad @ packed.t(), grad.t() @ x

    linear = Packed.apply if with_backward else lambda x, weight: x @ turned(weight)
    watch, rule = Watch(), fg.Rule(fg.patterns.linear, lambda x, weight, bias: linear(x, weight) + bias)
    eager = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 4))
    compiled = fg.compile(copy.deepcopy(eager), fg.Backend([rule], compiler="eager").replace(observer=watch))
    x = torch.randn(3, 6)
    for model in eager, compiled:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    assert (watch.graphs, watch.count) == (1, 2), watch.reasons


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_check_blames_a_wrong_backward_kernel(checkpointed):
    model, args = Transformer(layers=1, checkpointed=checkpointed), ids()
    fg.check(model, args, backend=fg.Backend([SWIGLU], compiler="eager"), grad=True, expect={swiglu: 1}).assert_ok()
    backend = fg.Backend([fg.Rule(fg.patterns.swiglu, as_op("wrong", factor=1.01))], compiler="eager")
    blame = fg.check(model, args, backend=backend, grad=True).blame
    assert (blame.name, blame.where.module) == ("swiglu", "layers.0")
    assert "own::swiglu_backward" in blame.reason and "the gradient of input" in blame.reason
    with pytest.raises(AssertionError, match=r"close|error"):
        exec(blame.repro, {})


def test_check_op_compares_the_backward_with_the_bodys():
    example = tensors((3, 4), (3, 4))
    fg.check_op(swiglu, example).assert_ok()
    (failure,) = fg.check_op(as_op("wrong", factor=1.01), example).failures
    assert "the gradient of up" in failure


def test_with_the_default_compiler_and_at_a_warm_start(tmp_path):
    for warm in False, True:
        torch.compiler.reset()
        compiled = fg.compile(layer, fg.Backend([SWIGLU], cache=tmp_path), dynamic=True)
        calls.clear()
        for rows in 7, 9:
            args = tensors((rows, 6), (6, 6), requires_grad=True)
            torch.testing.assert_close(*(torch.autograd.grad(run(*args).sum(), args) for run in (compiled, layer)))
        assert (calls["backward"], [start.warm for start in fg.starts(compiled)]) == (2, [warm])
