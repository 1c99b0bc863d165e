"""Programs that break a naive partitioner. The mock refuses to run a block that is not clean."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from mocks import Mock, offloaded
from torch.utils.checkpoint import checkpoint
from watching import barrier, scale_, store_, tensors, written_at

import fxgraft as fg
from fxgraft.offload import coverage


def outputs_repeat_and_pass_through(x):
    y = x.relu().exp()
    return y, x, y, x.t(), y[1], x.clone(), y.clone(), None, 3


def input_is_written_between_reads(x):
    before = x.exp()
    x.mul_(2)
    middle = x.sin()
    scale_(x, 3.0)
    x[1].add_(before[0])
    return before + middle + x.cos()


def write_goes_through_an_earlier_view(x):
    base = x * 2
    row = base[0]
    scale_(row, 2.0)
    row.add_(barrier(x)[1])
    return base.exp()


def tuple_is_read_on_both_sides(x):
    values, indices = x.sort()
    return barrier(values) * indices, torch.var_mean(barrier(x), 0)


def merging_would_make_a_cycle(x):
    a, b = x.exp(), x.sin()
    return (a + barrier(b)).tanh(), (b + barrier(a)).tanh()


def draws_keep_their_order(x):
    late = torch.rand_like(barrier(x.exp()))
    return late + 1, torch.rand(4, 8) * 2


def result_keeps_its_strides(x):
    y = x.t().exp()
    return barrier(y.t().view(-1)), y.stride(), y.as_strided((3, 3), (1, 2))


def constant_is_returned_and_written(x):
    ones = torch.ones(4, 8)
    scale_(ones, 2.0)
    return ones + x, torch.arange(3) * 2


def size_depends_on_data(x):
    return x.exp()[x > 0].sin().sum() * x.cos()


def branch_depends_on_data(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),)).tanh()


PROGRAMS = [
    outputs_repeat_and_pass_through,
    input_is_written_between_reads,
    write_goes_through_an_earlier_view,
    tuple_is_read_on_both_sides,
    merging_would_make_a_cycle,
    draws_keep_their_order,
    result_keeps_its_strides,
    constant_is_returned_and_written,
    size_depends_on_data,
    branch_depends_on_data,
]


@pytest.fixture(params=["mock", "onnxruntime"])
def delegate(request):
    if request.param == "mock":
        return Mock()
    pytest.importorskip("onnxruntime")
    return fg.delegates.OnnxRuntime()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_does_what_it_does_in_eager(program, delegate):
    for strategy, dynamic in (("fast", False), ("global", True)):
        calls = tensors((4, 8)), tensors((4, 8))
        watch = offloaded(program, *calls, delegate=delegate, min_block_size=1, strategy=strategy, dynamic=dynamic)
        assert coverage(watch.blocks) > 0


def test_one_compile_serves_every_size(delegate):
    def program(a, b):
        joined = torch.cat([a, b]).exp()
        return barrier(joined).view(-1, 2).sin() / joined.shape[0] + torch.arange(joined.numel() // 2)[:, None]

    calls = [tensors((n, 4), (m, 4)) for n, m in ((3, 5), (2, 9), (7, 7))]
    watch = offloaded(program, *calls, delegate=delegate, min_block_size=1, dynamic=True)
    assert watch.graphs == 1
    assert [cause.op for block in watch.blocks for cause in block.causes] == ["watching::barrier"]


def test_a_slice_may_be_empty_at_a_later_size(delegate):
    def program(x):
        return torch.cat([x[3:].exp(), x.sin()]).sum(0) + x[3:].cos().sum(0)

    offloaded(program, tensors((6, 4)), tensors((3, 4)), delegate=delegate, min_block_size=1, dynamic=True)


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_eagers(delegate, fused):
    model = tiny.Transformer(layers=1, fused=fused)
    backend = fg.Backend(compiler="eager", offload=fg.Offload(delegate))
    report = fg.check(model, tiny.ids(), backend=backend, grad=True)
    report.assert_ok()
    assert coverage(report.blocks) > 0.8


def test_batch_norm_updates_its_statistics_in_training(delegate):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    )
    backend = fg.Backend(compiler="eager", offload=fg.Offload(delegate, min_block_size=1))
    x = tensors((3, 2, 6, 6))
    fg.check(model, x, backend=backend, grad=True, then=[(x, {})]).assert_ok()


def test_a_cache_is_written_in_place(delegate):
    def step(cache, other, x, at):
        other.index_copy_(0, at, x.sin())
        return (F.silu(store_(cache, x.exp(), at)) @ other.T).tanh()

    args = (*tensors((6, 4), (6, 4), (1, 4)), torch.tensor([2]))
    watch = offloaded(step, args, delegate=delegate, min_block_size=1)
    for block in watch.blocks:
        assert not any(fg.graph.find(block.graph, op) for op in ("aten::index_copy", "aten::copy_", "aten::clone"))
    torch.compile(step, backend=fg.Backend(compiler="eager", offload=fg.Offload(delegate, 1)))(*args)
    assert written_at[-1] == args[0].data_ptr()


def test_weights_stay_live(delegate):
    model, ids = tiny.Transformer(layers=1).requires_grad_(False), tiny.ids()
    compiled = torch.compile(model, backend=fg.Backend(compiler="eager", offload=fg.Offload(delegate)))
    first = compiled(*ids)
    kept = first.clone()
    model.norm.weight.mul_(2)
    model.head.weight.data = torch.randn(50, 16)
    torch.testing.assert_close(compiled(*ids), model(*ids), rtol=1e-4, atol=1e-4)
    assert torch.equal(first, kept)


def test_blocks_and_inductor_pieces_pass_tensors_to_each_other():
    def program(x):
        return x.t().exp().sin().tanh().t().cos().neg()

    delegate = Mock(but=["aten::tanh"])
    offloaded(program, tensors((4, 8)), delegate=delegate, min_block_size=1, backend={"compiler": "inductor"})
    assert delegate.calls == 2


def test_results_of_a_decomposed_view_that_are_read_in_different_blocks():
    def program(x):
        q, k, v = (x * 2).unbind(1)
        return torch.erf(q.sin() * k) * v

    delegate = Mock(but=["aten::unbind", "aten::split", "aten::split_with_sizes", "aten::erf"])
    offloaded(program, (torch.randn(2, 3),), delegate=delegate, min_block_size=1)
    assert delegate.calls == 2


def test_dropout_inside_a_checkpoint():
    class TakesAll:
        def supports(self, node):
            return True

        def compile(self, graph_module, example_inputs):
            return graph_module.forward

    def program(x):
        return x + checkpoint(lambda x: torch.dropout(x.sin(), 0.3, True).cos(), x, use_reentrant=False)

    offloaded(program, (torch.randn(3, 4, requires_grad=True),), delegate=TakesAll())


@pytest.mark.parametrize("name", [torch.nn.functional.interpolate, "aten::upsample_nearest2d"])
def test_an_op_that_lowering_opens_stays_in_torch_whole(name):
    def program(x):
        return torch.nn.functional.interpolate(x.sin(), scale_factor=2.0).cos()

    watch = offloaded(program, (torch.randn(1, 2, 4, 4),), delegate=Mock(), min_block_size=1, keep_in_torch=[name])
    assert [block.ops for block in watch.blocks if block.delegate] == [1, 1]
