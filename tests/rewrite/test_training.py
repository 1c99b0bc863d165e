import copy

import pytest
import torch
import torch.nn.functional as F
from tiny import Transformer
from torch.utils.checkpoint import checkpoint
from watching import Watch, agrees, tensors

import fxgraft as fg


@torch.library.custom_op("training::swiglu", mutates_args=())
def no_backward(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


no_backward.register_fake(lambda gate, up: gate * up)
SWIGLU = fg.Rule(fg.patterns.swiglu, no_backward)


@pytest.mark.parametrize(
    "wrap", [lambda f, *args: f(*args), lambda f, *args: checkpoint(f, *args, use_reentrant=False)]
)
def test_a_kernel_needs_no_backward(wrap):
    def layer(x, w):
        return F.silu(x @ w) * x

    watch = agrees(
        lambda x, w: wrap(layer, wrap(layer, x, w), w), tensors((4, 6), (6, 6), requires_grad=True), passes=[SWIGLU]
    )
    assert watch.count == len(watch.calls(no_backward)) == 2


def test_the_backward_starts_from_an_output_of_the_replacement():
    def pattern(x, y):
        total = x + y
        return total.sin().exp() * 2, total

    @fg.op("training::total")
    def total(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y

    rule = fg.Rule(pattern, lambda x, y: (total(x, y).sin().exp() * 2, total(x, y)))
    watch = agrees(pattern, tensors((4,), (4,), requires_grad=True), passes=[rule])
    assert watch.count == 1
    forward, backward = (fg.graph.find_all(each, "aten::add") for each in watch.finals)
    assert (len(forward), len(backward)) == (0, 1)  # The one sums the two gradients of `total`.


def test_the_backward_pass_is_not_rewritten():
    product = fg.Rule(lambda a, b: a * b, lambda a, b: b * a)
    assert agrees(lambda x, y: (x * y).sin(), tensors((4,), (4,), requires_grad=True), passes=[product]).count == 1


def test_a_replacement_that_writes_leaves_saved_values_alone():
    @fg.op("training::swiglu_", mutates=("gate",))
    def swiglu_(gate: torch.Tensor, up: torch.Tensor) -> None:
        gate.copy_(F.silu(gate) * up)

    rule = fg.Rule(fg.patterns.swiglu, lambda gate, up: swiglu_(gate, up) or gate)
    assert agrees(lambda x, w: F.silu(x @ w) * x, tensors((4, 6), (6, 6), requires_grad=True), passes=[rule]).count == 1


def test_a_dropout_whose_mask_the_backward_needs():
    rule = fg.Rule(
        lambda a: torch.native_dropout(a, 0.5, True)[0].exp(), lambda a: torch.native_dropout(a, 0.5, True)[0].exp()
    )
    watch = agrees(
        lambda x: torch.native_dropout(x, 0.5, True)[0].exp(), tensors((40,), requires_grad=True), passes=[rule]
    )
    assert watch.count == 0


def test_the_graph_can_be_retained():
    x = torch.randn(4, requires_grad=True)
    loss = torch.compile(lambda x: (F.silu(x.exp()) * x).sum(), backend=fg.Backend([SWIGLU], compiler="eager"))(x)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))


@pytest.mark.parametrize(("compiler", "checkpointed"), [("inductor", False), ("eager", True)])
def test_twenty_steps_under_autocast_follow_eager(compiler, checkpointed):
    def losses(model, run):
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for step in range(20):
            ids = (torch.arange(18).view(2, 9) * 3 + step) % 50
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(run(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    model, watch = Transformer(layers=2, checkpointed=checkpointed), Watch()
    other = copy.deepcopy(model)
    expected = list(losses(model, model))
    backend = fg.Backend(compiler=compiler).replace(observer=watch)
    assert list(losses(other, torch.compile(other, backend=backend))) == pytest.approx(expected, rel=0.02)
    assert expected[-1] < 0.9 * expected[0]
    assert watch.sites == {"rms_norm": 5, "attention": 2}


def test_a_later_rule_leaves_what_only_the_backward_needs():
    @fg.op("training::geglu")
    def geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return fg.patterns.geglu(gate, up)

    rules = [fg.Rule(fg.patterns.geglu, geglu), fg.Rule(fg.patterns.gelu_tanh, fg.patterns.gelu_tanh.function)]
    args = tensors((4, 8), (4, 8), requires_grad=True)
    assert agrees(fg.patterns.geglu.function, args, passes=rules).sites == {"geglu": 1}


def test_two_calls_of_a_random_op_stay_two():
    @fg.op("training::noise", tags=torch.Tag.nondeterministic_seeded)
    def noise(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    agrees(lambda x, w: (noise(x) - noise(x)) * w, (torch.zeros(8), torch.ones(8, requires_grad=True)))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (x @ x.mT * 0.3).softmax(-1) @ x.sin() * 2,
        lambda x: F.scaled_dot_product_attention(x, x, x).cos(),
        lambda x: F.dropout(x.sin(), 0.5).cos(),
    ],
)
def test_inductor_runs_a_checkpoint_around_ops_that_may_draw_numbers(body):
    x, found = torch.randn(1, 2, 3, 4, requires_grad=True), []

    def program(x):
        return checkpoint(body, x, use_reentrant=False)

    for run in program, torch.compile(program, backend=fg.Backend()):
        torch.manual_seed(0)
        result = run(x)
        found.append((result, torch.autograd.grad(result.sum(), x)))
    torch.testing.assert_close(*found)
