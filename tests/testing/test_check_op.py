import pytest
import torch
from torch import Tensor

import fxgraft as fg

NAME = "test_check_op::subject"


def norm(x: Tensor, weight: Tensor, *, eps: float = 1e-2) -> Tensor:
    h = x.float()
    return (weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype)).contiguous()


def right(x, weight, *, eps):
    return (x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(x.dtype).contiguous()


def store(x: Tensor, out: Tensor) -> None:
    out.copy_(x * 2)


@pytest.fixture
def examples():
    torch.manual_seed(0)
    x, weight = torch.randn(16, 16), torch.randn(16, requires_grad=True)
    return [(x, weight), (x.T, weight, 1e-1), (x.bfloat16(), weight.bfloat16())]


def failures(body, kernel, *examples, when=None, **options):
    op = fg.op(NAME, **options)(body)
    if kernel is not None:
        op.kernel("cpu", when=when, name="mine")(kernel)
    return "\n".join(fg.check_op(op, *examples).failures)


def test_a_right_kernel_passes_though_it_rounds_elsewhere(examples):
    assert failures(norm, right, *examples) == ""
    assert failures(norm, right, *examples, device="cpu") == ""
    assert fg.check_op(torch.ops.test_check_op.subject, *examples).ok
    assert not fg.check_op(torch.ops.test_check_op.subject.default, *examples, rtol=0, atol=0).ok


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x, w, eps: right(x, w, eps=1e-6), "example 1: kernel mine differs from the body: output is off"),
        (lambda x, w, eps: right(x.as_strided((16, 16), (16, 1)), w, eps=eps), "example 2: kernel mine differs"),
        (lambda x, w, eps: right(x, w, eps=eps) * (1.05 if x.itemsize == 2 else 1), "example 3: kernel mine differs"),
        (lambda x, w, eps: right(x, w, eps=eps).float(), "example 3: kernel mine differs"),
        (lambda x, w, eps: right(x, w, eps=eps).T.contiguous().T, "strides (16, 1), but kernel mine gives it (1, 16)"),
        (lambda x, w, eps: (right(x, w, eps=eps), x.data.zero_())[0], "writes 'x', which mutates does not name"),
        (lambda x, w, eps: x.copy_(right(x, w, eps=eps)), "an alias of 'x'"),
        (lambda x, w, eps: (x, w), "returns (Tensor, Tensor), but the schema says (Tensor)"),
        (lambda x, w, eps: x.no_such_method(), "kernel mine raised AttributeError"),
    ],
)
def test_a_broken_kernel_is_named_and_the_examples_survive(examples, kernel, message):
    before = examples[0][0].clone()
    assert message in failures(norm, kernel, *examples)
    assert torch.equal(examples[0][0], before)


def test_an_earlier_kernel_is_checked_too(examples):
    op = fg.op(NAME)(norm)
    op.kernel("cpu", name="early")(lambda x, weight, eps: -right(x, weight, eps=eps))
    op.kernel("cpu", name="late")(right)
    (failure,) = fg.check_op(op, examples[0]).failures
    assert "kernel early" in failure


@pytest.mark.parametrize(
    ("fake", "message"),
    [
        (lambda x, weight, eps: x.new_empty(16), "the shape [16], but the body gives it [16, 16]"),
        (lambda x, weight, eps: x.new_empty(16, 16).half(), "the dtype torch.float16"),
        (lambda x, weight, eps: torch.empty_like(x), "example 2: the fake gives output the strides (1, 16)"),
        (lambda x, weight, eps: x, "aliases 'x'"),
    ],
)
def test_a_wrong_fake(examples, fake, message):
    assert message in failures(norm, None, *examples, fake=fake)


def test_a_body_that_needs_a_fake():
    def body(x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy() + 1)

    assert "give the op fake=" in failures(body, None, (torch.ones(2),))


def test_sizes_that_depend_on_data_and_random_numbers():
    def body(x: Tensor) -> list[Tensor]:
        return [x.nonzero().contiguous(), torch.rand_like(x)]

    state = torch.get_rng_state()
    assert failures(body, lambda x: body(x), (torch.ones(3),)) == ""
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kernel", "mutates", "message"),
    [
        (None, (), "the body writes 'out', which mutates does not name"),
        (None, ("x", "out"), "mutates names 'x', but no example saw it change"),
        (lambda x, out: store(x, out.clone()), "out", "kernel mine loses the write to out"),
        (lambda x, out: store(x + 1, out), "out", "kernel mine differs from the body: out is off"),
        (lambda x, out: store(x, out.as_strided((2,), (1,))), "out", "writes memory outside the elements"),
        (lambda x, out: store(x, out.resize_(1, 2)), "out", "changes the shape or strides of 'out'"),
    ],
)
def test_writes(kernel, mutates, message):
    out = torch.zeros(4)[::2]
    assert message in failures(store, kernel, (torch.ones(2), out), mutates=mutates)
    assert not out.any()


def test_a_declared_write_may_overlap_an_input():
    x = torch.ones(3)
    assert failures(store, lambda x, out: store(x, out), (x, x), (x[1:], x[:2]), mutates="out") == ""


def test_a_check_that_saw_nothing_fails(examples):
    assert "no example" in failures(norm, right)
    assert "kernel mine was not checked" in failures(norm, right, *examples, when=lambda x, weight, eps: x.ndim == 5)
    assert "no kernel takes it on CPU" in failures(norm, None, *examples, device="cuda")


def test_bad_input(examples):
    op = fg.op(NAME)(norm)
    with pytest.raises(TypeError, match="tuple of arguments"):
        fg.check_op(op, torch.ones(2))
    with pytest.raises(TypeError, match=r"takes \(x, weight, eps\)"):
        fg.check_op(op, (torch.ones(2),))
    with pytest.raises(TypeError, match=r"made by fg\.op"):
        fg.check_op(torch.add, *examples)


def test_a_kernel_that_returns_its_workspace():
    @fg.op("checked::doubled")
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    workspace = torch.empty(4)
    doubled.kernel("cpu")(lambda x: torch.mul(x, 2, out=workspace))
    assert "the same memory from two calls" in str(fg.check_op(doubled, (torch.randn(4),)))
